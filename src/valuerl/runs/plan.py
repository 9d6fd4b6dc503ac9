"""Checking everything about a run before anything is written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import Algo, built_in, find_algorithm, name_of
from valuerl.agents.models import Model
from valuerl.agents.optimizers import by_optax_name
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
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.api import check_fit
from valuerl.evaluation.baselines import Baseline, find_baseline, on_logged_states
from valuerl.evaluation.estimate import Holdout, Unsupported, hold_out, why_no_estimate
from valuerl.evaluation.playing import MOST_SLOTS
from valuerl.imports import (
    check_stored_reference,
    find_code,
    find_stored_code,
    import_extra,
    short_name,
)
from valuerl.policy import Conditions, stored_conditions
from valuerl.runs.budget import lengthened
from valuerl.runs.head_start import (
    Start,
    begin_with,
    check_weights,
    describe_log,
    log_again,
    log_of,
    name_of_log,
    with_head_start,
)
from valuerl.runs.rehearsal import rehearse
from valuerl.seeds import Stream
from valuerl.settings import recipes
from valuerl.settings.environment import wrappings
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Settings, validate
from valuerl.spaces.described import Spaces
from valuerl.spaces.portable import as_text
from valuerl.storage.folder import Record, RunFolder, package_versions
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
    eval_source = _eval_source(source, eval_env, spaces, *options)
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
    task = Task(spaces, _space_text(source, code), defaults, *traits)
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
    plan = _checked(Plan(record, algorithm, code, source, eval_source, warnings, ignored))
    return _readied(plan, log, start, given.get("baseline"), may_step)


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
    task = Task(log.spaces, _log_space_text(log.spaces, code), takes_workers=False, has_env=False)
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
    plan = _checked(Plan(record, algorithm, code, None, None, (), ignored))
    return _readied(plan, log, start, given.get("baseline"), may_step=True)


def _readied(
    plan: Plan, log: Log | None, start: Start | None, baseline: Any, may_step: bool
) -> Plan:
    """With the log, the first weights and the baseline, once each is known to serve."""
    record, s, holdout = plan.record, plan.record.settings, None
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


def plan_stored(
    folder: RunFolder,
    steps: int | None = None,
    env: EnvLike | None = None,
    eval_env: EnvLike | None = None,
    algo: Algo | None = None,
    wrappers: Sequence[Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
    data: Any = None,
    baseline: Any = None,
) -> Plan:
    record = folder.record()
    s = record.settings
    if steps is not None:
        s = lengthened(s, validate(Settings, {"steps": steps}).steps)
        s = s.model_copy(update={"steps_cap": 0}) if s.steps_cap else s
    if s.builds_on == recipes.BASELINE:
        raise UsageError(f"{folder.path} holds a baseline's scores, and has nothing to train.")
    record = record.model_copy(update={"settings": s})
    if not record.has_env:
        if env is not None or eval_env is not None:
            raise UsageError("This run has only its log. To score it, use evaluate with env.")
        code = _stored_code(folder, algo, network, optimizer)
        task = Task(record.spaces, _log_space_text(record.spaces, code))
        algorithm = bind(code.algo or built_in(s.builds_on), s.in_use(), task, code)
        return _resumed(Plan(record, algorithm, code, None, None), folder, data, baseline)
    if env is None:
        if record.env is None:
            raise UsageError("This run trained on a function or an instance. Pass env= again.")
        check_stored_reference(env := record.env, folder.path, "env")
    if record.has_eval_env and eval_env is None:
        raise UsageError("This run has an evaluation environment of its own. Pass eval_env= again.")
    code = _stored_code(folder, algo, network, optimizer)
    if wrappers is None:
        check_stored_wrappers(wrappers := s.wrappers, folder.path, env)
    elif _without_modules(wrappers) != _without_modules(s.wrappers):
        raise UsageError(f"This run's wrappers are {s.wrappers}, and resume can't change them.")
    options = s.env_kwargs, s.in_use().get("sticky_actions"), wrappers
    source = find_source(env, s.simulator, *options)
    if source.id and record.env and source.name != record.env_name:
        raise UsageError(f"This run trained on {record.env_name}, and resume can't change that.")
    if source.instance and s.num_envs > 1:
        raise UsageError(f"This run has {s.num_envs} environments. Pass a function that makes one.")
    check_fit(record.spaces, source)
    warnings = tuple(_compare(folder, source))
    task = Task(record.spaces, _space_text(source, code))
    algorithm = bind(code.algo or built_in(s.builds_on), s.in_use(), task, code)
    eval_source = _eval_source(source, eval_env, record.spaces, *options)
    eval_source = eval_source or (source if s.offline else None)
    plan = Plan(record, algorithm, code, source, eval_source, warnings)
    return _resumed(plan, folder, data, baseline)


def _resumed(plan: Plan, folder: RunFolder, data: Any, baseline: Any) -> Plan:
    record, s, start = plan.record, plan.record.settings, None
    log = log_again(record, data)
    if baseline is not None and short_name(baseline) != short_name(s.baseline or "none"):
        raise UsageError(
            f"This run's baseline is {s.baseline or 'none'}. Set another against it with evaluate."
        )
    if baseline is None and ":" in (s.baseline or ""):
        baseline = find_stored_code(str(s.baseline), folder.path, "baseline")
    if s.init and not folder.state_file.exists():
        start = Start.open(s.init, plan.code.network, plan.code.algo)
    ready = _readied(_checked(plan), log, start, baseline or s.baseline, may_step=True)
    return replace(ready, record=record)


def _stored_code(folder: RunFolder, algo: Algo | None, network: Any, optimizer: Any) -> Code:
    """The user's code, as given again or by its stored name. Its module may have changed."""
    s = folder.record().settings
    if isinstance(algo, Algorithm | type):
        algo = type(algo) if isinstance(algo, Algorithm) else algo
        algo = algo if ":" in (name := name_of(find_algorithm(algo))) else name
    given = {"algo": algo, "network": network, "optimizer": by_optax_name(optimizer)}
    found = {}
    for option, code in given.items():
        stored = getattr(s, option) or "none"
        if code is not None and short_name(code) != short_name(stored):
            noun = "algorithm" if option == "algo" else option
            raise UsageError(f"This run's {noun} is {stored}, and resume can't change it.")
        if ":" in stored:
            code = code or find_stored_code(stored, folder.path, option, Algorithm)
            found[option] = find_algorithm(code) if option == "algo" else find_code(code, option)
    return Code(**found)


def _space_text(source: Source, code: Code) -> str | None:
    if code.network is None:
        return None
    with source.opened() as env:
        return as_text(env.observation_space)


def _log_space_text(spaces: Spaces, code: Code) -> str | None:
    if code.network is None:
        return None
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


def _compare(folder: RunFolder, source: Source) -> Iterator[str]:
    """Refuse an environment that is known to differ from the run's, and warn of one that may."""
    before, now = {}, source.fingerprint
    with suppress(UsageError):  # The checkpoint holds the policy too, so the run can do without.
        before = stored_conditions(folder.policy_file).fingerprint
    changed = sorted(key for key in before | now if before.get(key) != now.get(key))
    if before and now and changed:
        raise UsageError(
            f"This environment differs from the run's in its {', '.join(changed)}, and resume "
            "can't change that. Give it as it was. If the change is harmless, pass as env a "
            "function that builds it without gymnasium.make."
        )
    if source.id is None:
        yield (
            f"The run went on in {source.protocol}. A function or an instance can't be compared in "
            "full with the environment that the run began in."
        )


def _without_modules(wrappers: Any) -> list[tuple[str, dict[str, Any]]]:
    """A wrapper may have moved to another module or function."""
    named = wrappings(validate(Settings, {"wrappers": wrappers}).wrappers)
    return [(short_name(w.reference), w.kwargs) for w in named]


def _checked(plan: Plan) -> Plan:
    s = plan.record.settings
    if plan.eval_source is None and (s.eval_every or s.final_episodes):
        raise UsageError("To evaluate while training on an instance, pass a second one: eval_env=.")
    if s.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    return plan


def _eval_source(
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
