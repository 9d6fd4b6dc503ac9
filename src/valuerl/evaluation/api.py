"""Scoring a stored policy on fresh episodes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import gymnasium as gym
from pydantic import BaseModel, Field

from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.trial import shares_state
from valuerl.envs.wrappers import ActionDisturb, StateNoise
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.playing import MOST_SLOTS, Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.imports import check_stored_reference
from valuerl.policy import Policy, opened
from valuerl.seeds import Stream
from valuerl.settings.schema import Real, Seed, Share, Size, Whole, validate
from valuerl.spaces.described import Spaces
from valuerl.storage.folder import PathLike


class _Options(BaseModel):
    episodes: Annotated[Size, Field(le=1_000_000)]
    seed: Seed
    state_noise: Annotated[Real, Field(ge=0)]
    noise_indices: list[Whole] | None
    action_disturb: Share
    max_steps: Size | None


def evaluate(
    policy: Policy | PathLike,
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
) -> Evaluation:
    """Score a policy or a run, by default on the environment that it was trained on.

    No episode shares its seed with training. An episode that the environment doesn't end is cut
    after `max_steps`, and counted in `capped_episodes`. An id or a function gets the run's
    wrappers, unless `wrappers` names others. An instance is used as it is.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options = validate(_Options, given)
    policy = opened(policy)
    source = source_for(policy, env, env_kwargs, wrappers)
    policy = capped(policy, source, options.max_steps)
    protocol = source.protocol
    if options.state_noise:
        protocol += f", state noise {options.state_noise:g}"
    if options.action_disturb:
        protocol += f", action disturbance {options.action_disturb:g}"
    slots = 1 if source.instance else min(options.episodes, MOST_SLOTS)
    if slots > 1 and shares_state(source, policy.spaces, options.seed, Stream.USER_EVALUATION):
        slots = 1
    source = replace(source, make=partial(_disturbed, source.make, options))
    with closing(source.episode_pool(slots, policy.spaces)) as pool:
        return Evaluator(pool, protocol).evaluate(
            policy, options.episodes, options.seed, Stream.USER_EVALUATION
        )


def source_for(
    policy: Policy,
    env: EnvLike | None,
    kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> Source:
    """The given environment, or the policy's own. Its own id brings back its own options."""
    trained, stored_in = policy.conditions, policy.file
    if stored_in and (stored_in.parent / "run.json").exists():
        stored_in = stored_in.parent
    if env is None:
        if trained.env is None:
            raise UsageError(
                "This policy was trained on a function or an instance. Give the environment again."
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
    check_fit(policy.spaces, source)
    return source


def capped(policy: Policy, source: Source, max_steps: int | None) -> Policy:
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
