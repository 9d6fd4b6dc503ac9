"""Mutual DDQN in the place of `auto`'s DDQN, for mutual-auto.toml."""

from typing import ClassVar

from valuerl.agents.rules import MutualDDQN
from valuerl.settings.recipes import AUTO


class MutualAuto(MutualDDQN):
    """Both members learn one traced return: the first one's choices, valued by their mean."""

    defaults: ClassVar = {name: x for name, x in AUTO["vector"].items() if name != "builds_on"}
    values_the_best = True

    def value(self, q):  # Widened gaps are allowed by the class that defines this.
        return super().value(q)

    def conditions(self):
        return (each for each in super().conditions() if each[0] != "trace")
