"""Scoring a stored policy on fresh episodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import gymnasium as gym
from pydantic import BaseModel, Field

from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.trial import check_tracked, shares_state
from valuerl.envs.wrappers import ActionDisturb, StateNoise
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.baselines import Baseline, find_baseline, from_a_table, is_baseline
from valuerl.evaluation.playing import MOST_SLOTS, Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.imports import check_stored_reference
from valuerl.policy import Conditions, Policy, in_spaces, opened
from valuerl.seeds import Stream
from valuerl.settings.references import Names
from valuerl.settings.schema import Real, Seed, Share, Size, Whole, validate
from valuerl.spaces.described import Spaces
from valuerl.storage.folder import PathLike, run_or_file


class _Options(BaseModel):
    episodes: Annotated[Size, Field(le=1_000_000)]
    seed: Seed
    state_noise: Annotated[Real, Field(ge=0)]
    noise_indices: list[Whole] | None
    action_disturb: Share
    max_steps: Size | None
    track: Names | None


def evaluate(
    policy: Policy | PathLike | Callable[..., Any],
    env: EnvLike | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    state_noise: float = 0.0,
    noise_indices: Sequence[int] | None = None,
    action_disturb: float = 0.0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    baseline: str | Callable[..., Any] | None = None,
    track: Sequence[str] | None = None,
) -> Evaluation:
    """Score a policy, a run or a baseline, by default on the environment that it was trained on.

    A baseline is a function from an observation to an action, or "random". As `baseline`, it plays
    the same episodes as the policy. `track` names keys of `info`, by default the run's.

    No episode shares its seed with training. An episode that the environment doesn't end is cut
    after `max_steps`, and counted in `capped_episodes`. An id or a function gets the run's
    wrappers, unless `wrappers` names others. An instance is used as it is.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options = validate(_Options, given)
    player, source = player_for(policy, env, env_kwargs, wrappers, options.max_steps, options.track)
    rival = baseline and Baseline.of(baseline, player.spaces, player.conditions)
    protocol = source.protocol
    if options.state_noise:
        protocol += f", state noise {options.state_noise:g}"
    if options.action_disturb:
        protocol += f", action disturbance {options.action_disturb:g}"
    which = options.episodes, options.seed, Stream.USER_EVALUATION
    slots = slots_for(source, player.spaces, *which)
    make: Callable[[], gym.Env] = partial(_disturbed, source.make, options)
    with ExitStack() as stack:
        if source.instance:  # It stays open until both have played.
            stack.callback(source.instance.close)
            make = partial(_KeptOpen, make())
        source = replace(source, make=make, protocol=protocol)
        theirs = rival.evaluate(source, slots, 0, *which) if rival else None
        if isinstance(player, Baseline):
            return replace(player.evaluate(source, slots, 0, *which), baseline=theirs)
        pool = stack.enter_context(closing(source.episode_pool(slots, player.spaces)))
        return replace(Evaluator(pool, protocol).evaluate(player, *which), baseline=theirs)


class _KeptOpen(gym.Wrapper):
    def close(self) -> None:
        pass


def slots_for(source: Source, spaces: Spaces, episodes: int, seed: int, stream: Stream) -> int:
    slots = 1 if source.instance else min(episodes, MOST_SLOTS)
    return 1 if slots > 1 and shares_state(source, spaces, seed, stream) else slots


def player_for(
    given: Any,
    env: EnvLike | None,
    kwargs: dict[str, Any] | None,
    wrappers: Sequence[Any] | None,
    max_steps: int | None,
    track: Sequence[str] | None = None,
) -> tuple[Policy, Source]:
    """A policy or a `Baseline`, ready to play in the environment that comes with it."""
    if is_baseline(given):
        find_baseline(given)  # First, since its module may register the id.
        if env is None:
            raise UsageError("A baseline has no environment of its own. Give one, as with --env.")
        source = find_source(env, None, kwargs, None, wrappers)
        cap = max_steps or source.defaults.get("eval_max_steps", Conditions.eval_max_steps)
        spaces = replace(source.describe(), tracked=tuple(track or ()))
        player: Policy = Baseline.of(given, spaces, Conditions(eval_max_steps=cap))
    elif isinstance(given, Baseline):
        player, source = given, _source_for(given, env, kwargs, wrappers)
    else:
        policy = opened(given)
        source = _source_for(policy, env, kwargs, wrappers)
        policy = _capped(policy, source, max_steps)
        tracked = policy.spaces.tracked if track is None else tuple(track)
        if policy.spaces.terms:
            player = from_a_table(policy, replace(source.describe(), tracked=tracked), source.name)
        else:
            player = in_spaces(policy, replace(policy.spaces, tracked=tracked))
    if track:
        check_tracked(source, player.spaces)
    return player, source


def _source_for(
    policy: Policy,
    env: EnvLike | None,
    kwargs: dict[str, Any] | None,
    wrappers: Sequence[Any] | None,
) -> Source:
    """The given environment, or the policy's own. Its own id brings back its own options."""
    trained, stored_in = policy.conditions, policy.file and run_or_file(policy.file)
    if env is None:
        if trained.env is None:
            raise UsageError(
                "This policy was trained on a function, an instance or a log alone. Give the "
                "environment again, as with --env."
            )
        if stored_in:
            check_stored_reference(trained.env, stored_in, "env")
        env = trained.env
    if wrappers is None and not isinstance(env, gym.Env):
        wrappers = trained.wrappers
        if stored_in:
            check_stored_wrappers(wrappers, stored_in, env)
    if env == trained.env:
        kwargs = trained.env_kwargs | (kwargs or {})
    own = env == trained.env or (trained.simulator == "gymnax" and hasattr(env, "default_params"))
    simulator = trained.simulator if own else None
    source = find_source(env, simulator, kwargs, trained.sticky_actions, wrappers)
    if not policy.spaces.terms:
        check_fit(policy.spaces, source)
    return source


def _capped(policy: Policy, source: Source, max_steps: int | None) -> Policy:
    """The policy with this step cap, or by default with one that no time limit exceeds."""
    cap = max(policy.conditions.eval_max_steps, source.defaults.get("eval_max_steps", 0))
    return Policy(policy.model, replace(policy.conditions, eval_max_steps=max_steps or cap))


def check_fit(spaces: Spaces, source: Source) -> None:
    if reason := spaces.mismatch(source.describe()):
        raise UsageError(f"The policy doesn't fit {source.name}: {reason}.")


def _disturbed(make: Callable[[], gym.Env], options: _Options) -> gym.Env:
    env = make()
    try:
        if options.state_noise or options.noise_indices:
            env = StateNoise(env, options.state_noise, options.noise_indices)
        return ActionDisturb(env, options.action_disturb) if options.action_disturb else env
    except UsageError:
        env.close()
        raise
