"""Both spaces of an environment, and the record of one step in it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl.arrays import Array, Observation
from valuerl.spaces.action_spaces import with_choices
from valuerl.spaces.actions import Actions, choices_of
from valuerl.spaces.observations import Leaf
from valuerl.spaces.terms import Terms

MASK_KEY = "action_mask"  # In `info`, or in a Dict observation.


class Step(NamedTuple):
    """What an environment answered. An episode's first step holds only its observation."""

    observation: Observation
    mask: Bool[Array, "*batch flags"] | None
    reward: Float[Array, "*batch"]
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]
    first: Bool[Array, "*batch"]
    tracked: Float[Array, "*batch keys"] | None = None

    def rows(self, index: Array) -> "Step":
        others: Any = (None if array is None else array[index] for array in self[1:])
        return Step(tuple(array[index] for array in self.observation), *others)

    def arrays(self) -> list[Array]:
        return [*self.observation, *(array for array in self[1:] if array is not None)]


@dataclass(frozen=True)
class Spaces:
    leaves: tuple[Leaf, ...]
    actions: Actions
    mask_in_observation: bool = False
    tracked: tuple[str, ...] = ()  # The keys of `info` that each step keeps.
    terms: Terms | None = None  # Of a table, where no environment gave the spaces.

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.leaves)

    @property
    def width(self) -> int:
        """The network inputs that an observation makes."""
        return sum(leaf.width for leaf in self.leaves)

    @cached_property
    def choices(self) -> Any:
        """The discrete parts of the actions, which a mask is about, or None."""
        return choices_of(self.actions)

    @cached_property
    def mask_leaves(self) -> list[int]:
        """Those that hold the mask, in the order of the action's parts."""
        fields = self.actions.nest.fields if self.actions.nest else []

        def place(leaf: int) -> int:
            path = self.leaves[leaf].path[1:]
            return next((i for i, x in enumerate(fields) if path[: len(x.path)] == x.path), 0)

        return sorted(
            (i for i, x in enumerate(self.leaves) if x.path[:1] == (MASK_KEY,)), key=place
        )

    def real(self, observation: Observation) -> Observation:
        """A pool's observation with its origins added back, as `Policy.act` takes it."""
        return tuple(leaf.real(x) for leaf, x in zip(self.leaves, observation, strict=True))

    def observed_mask(self, observation: Observation) -> Bool[Array, "batch flags"] | None:
        """The mask that a batch of observations holds, if these spaces have it there."""
        if not self.mask_in_observation:
            return None
        parts = [
            observation[i].reshape(-1, math.prod(self.leaves[i].shape)) != 0
            for i in self.mask_leaves
        ]
        return parts[0].__array_namespace__().concat(parts, axis=1)

    def final_mask(
        self, mask: Bool[Array, "batch flags"], terminated: Array, truncated: Array
    ) -> Bool[Array, "batch flags"]:
        """Where an episode has ended, no action follows, and its mask may well allow none."""
        stuck = ~self.choices.allows_any(mask)
        return mask | (terminated | (truncated & stuck))[:, None]

    def blank_step(self, *batch: int, stored: bool = False) -> Step:
        """Arrays to write steps into. If `stored`, a frame stack has only its newest frame."""
        return Step(
            observation=tuple(
                np.zeros(
                    (*batch, *(leaf.stored_shape if stored else leaf.shape)), leaf.stored_dtype
                )
                for leaf in self.leaves
            ),
            mask=np.ones((*batch, self.choices.width), bool) if self.actions.masked else None,
            reward=np.zeros(batch),
            terminated=np.zeros(batch, bool),
            truncated=np.zeros(batch, bool),
            first=np.zeros(batch, bool),
            tracked=np.zeros((*batch, len(self.tracked))) if self.tracked else None,
        )

    def stored_step(self, step: Step) -> Step:
        """A view of it in which each frame stack has only its newest frame."""
        observation = tuple(
            np.moveaxis(x, -len(leaf.shape), 0)[-1] if leaf.stacked else x
            for leaf, x in zip(self.leaves, step.observation, strict=True)
        )
        return step._replace(observation=observation)

    def blank_action(self, *batch: int) -> Shaped[np.ndarray, "..."]:
        return self.actions.blank(*batch)

    def fault(self, step: Step) -> str | None:
        """What is wrong with a batch of steps, if anything."""
        if not abs(step.reward).max() <= np.finfo(np.float32).max:
            return "the reward is NaN or infinite"
        for leaf, batch in zip(self.leaves, step.observation, strict=True):
            if fault := leaf.fault(batch):
                return fault
        if self.actions.masked and not self.choices.allows_any(step.mask).all():
            return "the action mask leaves no legal action, yet the episode has not ended"
        return None

    def mismatch(self, other: "Spaces") -> str | None:
        """Why a policy for these spaces can't act in the other ones, if it can't."""
        ours, theirs = (
            [(leaf.name, leaf.shape, leaf.sizes, leaf.starts) for leaf in spaces.leaves]
            for spaces in (self, other)
        )
        if ours != theirs:
            expected, found = (
                ", ".join(f"{name} {sizes or shape}" for name, shape, sizes, _ in leaves)
                for leaves in (ours, theirs)
            )
            return f"it expects {expected}, and the environment gives {found}"
        for leaf, given in zip(self.leaves, other.leaves, strict=True):
            if leaf.scale != given.scale:
                return f"it expects {leaf.name} up to {leaf.scale:g}, not up to {given.scale:g}"
        actions = other.actions
        if own := self.choices:
            # A mask in the observation is there for any policy, whether it heeds it or not.
            masked = self.actions.masked if other.mask_in_observation else actions.masked
            actions = with_choices(actions, dtype=own.dtype, masked=masked, factored=own.factored)
        if self.actions != actions:
            return f"it expects {self.actions}, and the environment has {other.actions}"
        return None
