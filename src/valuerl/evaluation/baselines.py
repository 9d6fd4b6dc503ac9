"""Baselines: a function from an observation to an action, or random actions."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl import behaviors
from valuerl.agents.models import Architecture, Model
from valuerl.arrays import Array
from valuerl.data import flat
from valuerl.data.log import Log
from valuerl.envs.base import Source
from valuerl.envs.steering import Act, Steered, by_function
from valuerl.errors import UsageError
from valuerl.evaluation.estimate import Unsupported
from valuerl.evaluation.playing import Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.figures import counted
from valuerl.imports import find_code, reference_of
from valuerl.policy import Conditions, Episode, Policy, in_spaces
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Spaces
from valuerl.spaces.nesting import nested
from valuerl.spaces.numbers import Misfit

RANDOM = "random"


class Baseline(Policy):
    """An evaluator plays it at random. With a function, the environment is `steered` by that."""

    def __init__(
        self, name: str, start: Callable[[], Act] | None, spaces: Spaces, conditions: Conditions
    ) -> None:
        architecture = Architecture(family=RANDOM, spaces=spaces, hidden=())
        super().__init__(Model(architecture, (), None, None, ()), conditions)
        self.name, self.begin = name, start

    @staticmethod
    def of(given: Any, spaces: Spaces, conditions: Conditions) -> "Baseline":
        function = find_baseline(given)
        return Baseline(reference_of(given), function and by_function(function), spaces, conditions)

    def steered(self, make: Callable[..., gym.Env]) -> Callable[..., gym.Env]:
        how = self.name, self.begin, self.spaces.actions.masked
        return partial(_steered, make, how) if self.begin else make

    def evaluate(
        self,
        source: Source,
        slots: int,
        workers: int,
        episodes: int,
        seed: int,
        stream: Stream,
        poll: Callable[[], None] = lambda: None,
    ) -> Evaluation:
        """On the episodes that a policy plays with this seed and stream."""
        source = replace(source, make=self.steered(source.make))
        with closing(source.episode_pool(slots, self.spaces, workers)) as pool:
            played = Evaluator(pool, "", poll).play(self, episodes, seed, stream, "random")
        unvalued = tuple(episode._replace(q_error=0.0, q_steps=0.0) for episode in played)
        return Evaluation(unvalued, source.protocol, name=self.name)


def is_baseline(given: Any) -> bool:
    """And not a policy or a path. A run that exists wins over a baseline of its name."""
    is_named = isinstance(given, str) and re.fullmatch(rf"{RANDOM}|[\w.]+:[\w.]+", given)
    return callable(given) or bool(is_named and not Path(given).exists())


def from_a_table(policy: Policy, spaces: Spaces, env_name: str) -> Policy:
    """A policy that knows only a table's columns, in an environment with these spaces."""
    own, terms = policy.spaces, policy.spaces.terms
    assert terms is not None
    names = flat.observation_names(spaces.leaves)
    if len(names) != len(terms.columns):
        raise UsageError(
            f"The policy doesn't fit {env_name}: it reads the columns {', '.join(terms.columns)}, "
            f"and an observation there has {counted(len(names), 'number')}."
        )
    if flat.mismatch(own, spaces) is None:
        return in_spaces(policy, replace(own, tracked=spaces.tracked, terms=None))
    places, wanted = flat.places_of(terms.columns, spaces.leaves), flat.action_names(spaces.actions)
    parts = [name.partition(".")[2] for name in flat.action_names(own.actions)]
    parts = flat.in_order("The policy's table", parts, wanted, "action")
    flags = _flag_places(own, spaces, dict(zip(wanted, parts, strict=True)))

    def act(episode: Episode, observation: Any, reward: float, mask: Any) -> Any:
        row = np.concatenate([leaf.given(observation).ravel() for leaf in spaces.leaves])
        legal = None
        if flags and mask is not None:
            legal = np.append(spaces.choices.flat_mask(mask), True)[flags]
        action = episode.act(row[places], reward, action_mask=legal)
        numbers = [action[x] for x in parts] if isinstance(action, dict) else np.ravel(action)
        return flat.as_envs_take(spaces.actions, [*numbers])

    return Baseline("the policy", lambda: partial(act, policy.start()), spaces, policy.conditions)


def _flag_places(own: Spaces, spaces: Spaces, part_of: dict[str, str]) -> list[int]:
    """Of a table's choices in the environment's mask, or −1. A table has only those it logged."""
    theirs = ((part_of[name], x) for name, xs in flat.choices_by_column(spaces).items() for x in xs)
    places = {choice: place for place, choice in enumerate(theirs)}
    ours = flat.choices_by_column(own).items()
    return [places.get((name.partition(".")[2], x), -1) for name, xs in ours for x in xs]


def on_logged_states(function: Any, seed: int, log: Log) -> Array:
    """A baseline's action in each row, as an agent would give it."""
    spaces, (observation, mask, *_) = log.spaces, log.steps
    if function is None:
        return behaviors.at_random(spaces.actions, mask, len(log), generator(seed, Stream.FINAL))
    act, terms = by_function(function)(), spaces.terms
    actions: Any = spaces.actions
    masks = [None] * len(log) if mask is None else mask
    rows = zip(*map(np.copy, spaces.real(observation)), masks, strict=True)
    answers = [act(nested(spaces.leaves, seen), 0.0, legal) for *seen, legal in rows]
    try:
        given = (terms.action(x) if terms else x for x in answers)
        action = actions.from_env(np.concatenate([actions.flattened(x, 1) for x in given]))
    except Misfit as misfit:
        raise Unsupported(f"its {misfit}") from None
    if not np.isfinite(action).all():
        raise Unsupported("its action is NaN or infinite")
    return action


def find_baseline(given: Any) -> Callable[..., Any] | None:
    """None stands for random actions."""
    if given == RANDOM:
        return None
    if isinstance(given, type) or not (callable(given) or ":" in str(given)):
        raise UsageError(
            f"A baseline is {RANDOM}, or a function from an observation to an action, named as "
            f"my_module:my_rule. It can't be {given!r}."
        )
    return find_code(given, "baseline")


def _steered(make: Callable[..., gym.Env], how: tuple[Any, ...], **keywords: Any) -> gym.Env:
    return Steered(make(**keywords), *how)
