"""A few steps before training, to find what would spoil a run without any error."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from valuerl.envs import answers
from valuerl.envs.base import Source
from valuerl.envs.layers import layers
from valuerl.envs.serial import check_distinct
from valuerl.errors import UsageError, unknown
from valuerl.seeds import Stream, episode_seed
from valuerl.spaces.described import Spaces
from valuerl.spaces.origins import may_need_origin, with_origin

MOMENTS = 5  # Of each copy: a reset and four steps.
MOST_ROUNDS = 3
PATIENCE_SECONDS = 0.1  # No round begins after this, so a slow simulator plays only one.
CONFIRMATIONS = 4  # So that chance alone refuses no environment.


class Moment(NamedTuple):
    observation: list[np.ndarray]
    outcome: tuple[Any, ...]


def with_origins(source: Source, spaces: Spaces) -> Spaces:
    """The spaces, with an origin for each reading that float32 would round away."""
    if not any(map(may_need_origin, spaces.leaves)):
        return spaces
    with _global_randomness(0), source.opened() as env:
        if source.instance:  # It may be a live system, so it gets no action.
            moments = [next(_play(env, spaces, [seed])) for seed in range(3)]
        else:
            moments = list(_until_an_error(_play(env, spaces, range(MOMENTS))))
    leaves = [
        with_origin(leaf, [moment.observation[i] for moment in moments])
        for i, leaf in enumerate(spaces.leaves)
    ]
    return replace(spaces, leaves=tuple(leaves))


def check_wrappers(
    source: Source, spaces: Spaces, is_scored: bool, may_step: bool
) -> Iterator[str]:
    """Yields warnings of wrappers that learn. Refuses a known one if it would spoil a score."""
    if type(source) is not Source:
        return
    with source.opened() as env:
        for layer in layers(env):
            if isinstance(layer, gym.wrappers.NormalizeObservation) and layer.update_running_mean:
                message = (
                    "NormalizeObservation learns statistics that the policy would lack, so the "
                    "policy would act wrongly in every other copy of the environment. Remove it "
                    "and set normalize, which keeps the statistics in the policy."
                )
                if is_scored or not source.instance:
                    raise UsageError(message)
                yield message
                return
        if may_step and not source.instance and (name := _drifting_wrapper(env, spaces)):
            yield (
                f"The wrapper {name} gives different observations for the same seed. If it learns "
                "statistics, the policy will lack them: use the setting normalize instead."
            )


def check_tracked(source: Source, spaces: Spaces) -> None:
    """Refuse a slip of the pen. Any other key may yet come with a rare event."""
    seen: dict[str, None] = {}
    with _global_randomness(0), source.opened() as env, suppress(Exception):
        observation, info = answers.reset(env, 0)
        mask = answers.any_mask(env, observation, info) if spaces.actions.masked else None
        if not source.instance:  # It may be a live system.
            info = answers.step(env, spaces.actions.sample(np.random.default_rng(0), mask))[4]
        seen = dict.fromkeys(map(str, info))
    for key in spaces.tracked:
        if key not in seen and get_close_matches(key.lower(), map(str.lower, seen), cutoff=0.9):
            raise unknown("key of info to track:", key, seen)


def ignores_seed(source: Source, spaces: Spaces) -> bool:
    """Whether like copies answer differently, and their spec doesn't say that they would."""
    if all(trial.alone() == trial.alone(global_seed=1) for trial in _rounds(source, spaces)):
        return False
    with source.opened() as env:
        return not (env.unwrapped.spec and env.unwrapped.spec.nondeterministic)


def shares_state(source: Source, spaces: Spaces, seed: int, stream: Stream) -> bool:
    """Whether a copy answers differently while another plays episodes of its own."""
    return any(
        trial.is_disturbed([episode_seed(seed, stream, -1, trial.turn, k) for k in range(MOMENTS)])
        for trial in _rounds(source, spaces)
    )


def _rounds(source: Source, spaces: Spaces) -> Iterator["_Trial"]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    for turn in range(MOST_ROUNDS if source.is_copied_in_python else 0):
        yield _Trial(source.make, spaces, turn)
        if time.monotonic() > deadline:
            return


@dataclass(frozen=True)
class _Trial:
    """Each play has a new copy, since a sound one may carry something over between episodes."""

    make: Callable[[], gym.Env]
    spaces: Spaces
    turn: int  # Of the rounds, which differ in their actions.

    def alone(self, global_seed: int = 0) -> list[Any]:
        with _global_randomness(global_seed), closing(self.make()) as env:
            return _comparable(self._watched(env))

    def is_disturbed(self, others_seeds: Sequence[int]) -> bool:
        alone, beside = self.alone(), self._beside_another(others_seeds)
        # Not in turns, which would fall in step with copies that each take the next of a few maps.
        return (
            beside != alone
            and all(self.alone() == alone for _ in range(CONFIRMATIONS))
            and all(self._beside_another(others_seeds) == beside for _ in range(CONFIRMATIONS))
        )

    def _watched(self, env: gym.Env) -> Iterator[Moment]:
        return _play(env, self.spaces, [0] * MOMENTS, self.turn)

    def _beside_another(self, seeds: Sequence[int]) -> list[Any]:
        with _global_randomness(0), closing(self.make()) as env:
            with _global_randomness(1):
                other = self.make()
            with closing(other):
                check_distinct([env, other])
                others = _until_an_error(_play(other, self.spaces, seeds, MOST_ROUNDS + self.turn))
                return _comparable(_in_turns(self._watched(env), others))


def _in_turns(moments: Iterator[Moment], others: Iterator[Moment]) -> Iterator[Moment]:
    for turn, moment in enumerate(moments, 1):
        yield moment
        # Copies that share only a global generator each still follow their own rules.
        with _global_randomness(turn):
            next(others, None)


def _play(
    env: gym.Env, spaces: Spaces, seeds: Sequence[int], action_seed: int = 0
) -> Iterator[Moment]:
    """A moment for each seed: a random legal action, or where one is due a reset with that seed."""
    rng, actions, ended = np.random.default_rng(action_seed), spaces.actions, True
    outcome: list[Any]
    observation: Any = None
    info: answers.Info = {}
    for seed in seeds:
        if ended:
            (observation, info), outcome = answers.reset(env, seed), []
        else:
            mask = answers.any_mask(env, observation, info) if actions.masked else None
            observation, *outcome, info = answers.step(env, actions.sample(rng, mask))
        ended = any(outcome[1:])
        yield Moment([leaf.given(observation).copy() for leaf in spaces.leaves], tuple(outcome))


def _until_an_error(moments: Iterator[Moment]) -> Iterator[Moment]:
    """A broken step is for training to report, which knows the step and keeps what it learned."""
    with suppress(Exception):
        yield from moments


def _comparable(moments: Iterator[Moment]) -> list[Any]:
    # As bytes, in which NaN equals itself.
    return [
        [np.asarray(x, np.float64).tobytes() for x in (*observation, outcome)]
        for observation, outcome in _until_an_error(moments)
    ]


def _drifting_wrapper(env: gym.Env, spaces: Spaces) -> str | None:
    """The innermost wrapper whose first observation changes with use, while its input doesn't."""
    stack = layers(env)
    if all(type(layer).__module__.startswith("gymnasium.") for layer in stack[1:]):
        return None

    def first_observation(layer: gym.Env) -> Any:
        with _global_randomness(0):
            return deepcopy(answers.reset(layer, 0)[0])

    def drifts(layer: gym.Env) -> bool:
        before = first_observation(layer)
        _comparable(_play(env, spaces, [1, 2]))
        return not data_equivalence(before, first_observation(layer), exact=True)

    if not drifts(env):
        return None
    culprit = next(filter(drifts, stack[:-1]), env)
    return None if culprit is stack[0] else type(culprit).__name__


@contextmanager
def _global_randomness(seed: int) -> Iterator[None]:
    """Seed NumPy's and Python's global generators, and leave them as they were."""
    numpys, pythons = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
