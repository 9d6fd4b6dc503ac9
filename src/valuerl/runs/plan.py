"""Checking everything about a run before anything is written."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import find_algorithm
from valuerl.agents.models import Model
from valuerl.agents.resolve import Code, Task, bind, check_given, resolve
from valuerl.data.log import Log
from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.trial import (
    check_tracked,
    check_wrappers,
    ignores_seed,
    shares_state,
    with_origins,
)
from valuerl.errors import UsageError
from valuerl.evaluation.api import check_fit
from valuerl.evaluation.baselines import Baseline, find_baseline, on_logged_states
from valuerl.evaluation.estimate import Holdout, Unsupported, hold_out, why_no_estimate
from valuerl.evaluation.playing import MOST_SLOTS
from valuerl.imports import find_code, import_extra
from valuerl.policy import Conditions
from valuerl.runs.head_start import (
    Start,
    begin_with,
    check_weights,
    describe_log,
    log_of,
    name_of_log,
    with_head_start,
)
from valuerl.runs.rehearsal import rehearse
from valuerl.seeds import Stream
from valuerl.settings import recipes
from valuerl.settings.recipes import Recipe
from valuerl.spaces.described import Spaces
from valuerl.spaces.portable import as_text
from valuerl.storage.folder import Record, package_versions
from valuerl.training.learner import Learner


@dataclass(frozen=True)
class Plan:
    record: Record
    algorithm: Algorithm
    code: Code
    source: Source | None  # None for a run that has only its log.
    eval_source: Source | None
    warnings: tuple[str, ...] = ()  # For the user to see, and for the run to keep.
    ignored: dict[str, str] = field(default_factory=dict)  # Optional settings, with the reason.
    log: Log | None = None  # The part to learn from.
    holdout: Holdout | None = None
    about_the_log: str = ""
    start: Model | None = None  # The weights to begin with.
    baseline: Any = None

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.algorithm, self.record.figures, len(self.log or ()))

    @property
    def replay_bytes(self) -> int:
        return self.learner.ring.nbytes

    @property
    def eval_slots_and_workers(self) -> tuple[int, int]:
        s, source = self.record.settings, self.eval_source
        is_instance = source and source.instance
        return (1, 0) if is_instance else (min(s.eval_episodes, MOST_SLOTS), s.env_workers)

    @property
    def conditions(self) -> Conditions:
        s = self.record.settings
        names = {
            "simulator",
            "env_kwargs",
            "wrappers",
            "gamma",
            "clip_rewards",
            "eval_epsilon",
            "eval_max_steps",
        }
        sticky = s.in_use().get("sticky_actions")
        return Conditions(
            self.record.env,
            sticky_actions=sticky,
            fingerprint=self.source.fingerprint if self.source else {},
            **s.model_dump(include=names),
        )


def plan_new(
    env: EnvLike | None,
    given: Mapping[str, Any],
    eval_env: EnvLike | None = None,
    may_step: bool = True,
    optional: Collection[str] = (),
) -> Plan:
    """Unless `may_step`, the plan lacks origins and some checks, and is not one to train by."""
    given, start = begin_with(given, has_env=env is not None)
    explicit = check_given(given, optional)
    algo, network = given.get("algo") or "auto", given.get("network")
    code = Code(
        None if algo == "auto" else find_algorithm(algo),
        network and find_code(network, "network"),
        given.get("optimizer"),
    )
    if env is None:
        return _plan_from_the_log_alone(given, explicit, code, start, eval_env, optional)
    chosen = recipes.PRESETS.get(explicit.get("preset", ""), {}) | explicit
    # The wrappers as they were given: the settings keep only their names.
    options = chosen.get("env_kwargs"), chosen.get("sticky_actions"), given.get("wrappers")
    source = find_source(env, chosen.get("simulator"), *options)
    spaces = source.describe()
    eval_source = find_eval_source(source, eval_env, spaces, *options)
    if explicit.get("offline"):
        eval_source = eval_source or source
    if start:
        spaces = start.fitted(spaces, source.name)
    elif may_step and "data" in explicit:
        spaces = with_origins(source, spaces)
    log = log_of(given, explicit, spaces)
    defaults = dict(source.defaults)
    if eval_env is not None and eval_source:
        defaults.pop("eval_every", None)
        defaults |= {k: v for k, v in eval_source.defaults.items() if k == "eval_max_steps"}
    if eval_source is None:
        explicit = {"eval_every": 0, **explicit}
    traits = bool(source.instance), type(source) is Source
    task = Task(spaces, space_text(source, spaces, code), defaults, *traits)
    task = with_head_start(task, explicit, log, start)
    algorithm, ignored = resolve(explicit, task, code, optional)
    warnings = tuple(_trial(source, eval_source, algorithm, may_step))
    if may_step and not (start or log):
        spaces = with_origins(source, spaces)
    task = replace(task, spaces=replace(spaces, tracked=tuple(algorithm.settings.track or ())))
    algorithm = bind(type(algorithm), algorithm.settings.in_use(), task, code)
    record = Record(
        env=source.id,
        env_name=source.name,
        has_eval_env=eval_env is not None,
        protocol=(eval_source or source).protocol,
        solved_at=source.solved_at,
        settings=algorithm.settings,
        spaces=task.spaces,
        versions=package_versions(),
    )
    plan = Plan(record, algorithm, code, source, eval_source, warnings, ignored)
    return readied(plan, log, start, given.get("baseline"), may_step)


def _plan_from_the_log_alone(
    given: Mapping[str, Any],
    explicit: Recipe,
    code: Code,
    start: Start | None,
    eval_env: EnvLike | None,
    optional: Collection[str],
) -> Plan:
    if eval_env is not None:
        raise UsageError("To score a log's policy, give the environment as env, with offline=True.")
    log = log_of(given, explicit, start.fitted(None, "") if start else None)
    assert log is not None
    task = Task(log.spaces, space_text(None, log.spaces, code), takes_workers=False, has_env=False)
    task = with_head_start(task, explicit, log, start)
    algorithm, ignored = resolve(explicit, task, code, optional)
    record = Record(
        env=None,
        env_name=name_of_log(explicit["data"]),
        has_env=False,
        protocol="held-out episodes of the log",
        solved_at=None,
        settings=algorithm.settings,
        spaces=log.spaces,
        versions=package_versions(),
    )
    plan = Plan(record, algorithm, code, None, None, (), ignored)
    return readied(plan, log, start, given.get("baseline"), may_step=True)


def readied(
    plan: Plan, log: Log | None, start: Start | None, baseline: Any, may_step: bool
) -> Plan:
    """With the log, the first weights and the baseline, once each is known to serve."""
    record, s, holdout = plan.record, plan.record.settings, None
    if plan.eval_source is None and (s.eval_every or s.final_episodes):
        raise UsageError("To evaluate while training on an instance, pass a second one: eval_env=.")
    if s.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    digest, about = (log.digest, describe_log(log)) if log else (None, "")
    if log and log.spaces.actions != (actions := plan.algorithm.spaces.actions):
        log = replace(log, action=actions.from_env(log.spaces.actions.to_env(log.action)))
        log = replace(log, spaces=replace(log.spaces, actions=actions))  # Now factored, or not.
    if log and not record.has_env:
        log, holdout = hold_out(log, s.holdout, s.seed, why_no_estimate(plan.algorithm))
    baseline = baseline if s.baseline else None
    weights = start.policy.model if start else None
    plan = replace(plan, log=log, holdout=holdout, about_the_log=about, start=weights)
    function = find_baseline(baseline) if baseline else None
    if function and holdout and holdout.log:  # So that its mistake shows before the training.
        with suppress(Unsupported):
            on_logged_states(function, s.seed, holdout.log.spans(*np.array([[0], [1]])))
    if baseline and plan.eval_source and may_step and not plan.eval_source.instance:
        one_step = replace(plan.conditions, eval_max_steps=1)
        trial = Baseline.of(baseline, record.spaces, one_step)
        trial.evaluate(plan.eval_source, 1, 0, 1, s.seed, Stream.FINAL)
    if s.track and plan.source and may_step:
        check_tracked(plan.source, record.spaces)
    figures = rehearse(plan.learner) if may_step else ()
    if start:
        check_weights(plan.algorithm, start)
    record = record.model_copy(update={"figures": figures, "log_digest": digest})
    return replace(plan, record=record, baseline=baseline)


def space_text(source: Source | None, spaces: Spaces, code: Code) -> str | None:
    """The observation space that a user's network is built for."""
    if code.network is None:
        return None
    if source:
        with source.opened() as env:
            return as_text(env.observation_space)
    if spaces.terms is None:
        raise UsageError("With a Minari dataset, a network of your own needs the environment too.")
    return as_text(gym.spaces.Box(-np.inf, np.inf, spaces.leaves[0].shape))


def _trial(
    source: Source, scored: Source | None, algorithm: Algorithm, may_step: bool
) -> Iterator[str]:
    """Yields warnings, and refuses what would spoil the run."""
    s, spaces = algorithm.settings, algorithm.spaces
    evaluates = bool(s.eval_every or s.final_episodes)
    yield from check_wrappers(source, spaces, evaluates, may_step)
    if scored and scored is not source:
        yield from check_wrappers(scored, spaces, evaluates, may_step)
    if not may_step:
        return
    plays_episodes = scored is source and (evaluates or algorithm.has_members)
    eval_slots = min(s.eval_episodes, MOST_SLOTS) if plays_episodes else 0
    most = max(s.num_envs, eval_slots)
    # Evaluation meets training's copies unless it has workers of its own, or comes only after it.
    copies = s.num_envs + eval_slots if s.eval_every and not s.env_workers else most
    if copies > max(1, s.env_workers) and shares_state(source, spaces, s.seed, Stream.EVALUATION):
        raise UsageError(
            f"Copies of {source.name} disturb each other: one answers differently while another "
            "is in use. Keep its state on self, not in a global or a class attribute. Or "
            f"give each copy a process, with num_envs={most} and env_workers={most}. For a system "
            "of which there is only one, set num_envs=1, eval_every=0 and eval_episodes=1."
        )
    if ignores_seed(source, spaces):
        yield (
            f"{source.name} ignores its seed: two copies with the same seed and actions answered "
            "differently, so this run can't be repeated. Unless that is its nature, call "
            "super().reset(seed=seed) and draw only from self.np_random."
        )


def find_eval_source(
    source: Source,
    eval_env: EnvLike | None,
    spaces: Spaces,
    kwargs: Any,
    sticky: float | None,
    wrappers: Any,
) -> Source | None:
    if eval_env is None:
        return None if source.instance else source
    wrappers = () if isinstance(eval_env, gym.Env) else wrappers
    found = find_source(eval_env, None, kwargs if eval_env == source.id else None, sticky, wrappers)
    if found.instance and source.instance and found.instance.unwrapped is source.instance.unwrapped:
        raise UsageError("eval_env must be a second instance: evaluating would reset training's.")
    check_fit(spaces, found)
    return found
