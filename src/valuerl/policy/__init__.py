"""A trained policy, and its file."""

from valuerl.policy.acting import Conditions, Episode, Policy, in_spaces
from valuerl.policy.loading import load, opened, stored_conditions

__all__ = ["Conditions", "Episode", "Policy", "in_spaces", "load", "opened", "stored_conditions"]
