"""Checking everything about a run before anything is written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import gymnasium as gym

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import Algo, built_in, find_algorithm, name_of
from valuerl.agents.optimizers import by_optax_name
from valuerl.agents.resolve import Code, Task, bind, check_given, resolve
from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.trial import check_wrappers, ignores_seed, shares_state, with_origins
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.api import check_fit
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
from valuerl.runs.rehearsal import rehearse
from valuerl.seeds import Stream
from valuerl.settings import recipes
from valuerl.settings.environment import wrappings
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
    source: Source
    eval_source: Source | None
    warnings: tuple[str, ...] = ()  # For the user to see, and for the run to keep.
    ignored: dict[str, str] = field(default_factory=dict)  # Optional settings, with the reason.

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.algorithm, self.record.figures)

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
            fingerprint=self.source.fingerprint,
            **s.model_dump(include=names),
        )


def plan_new(
    env: EnvLike,
    given: Mapping[str, Any],
    eval_env: EnvLike | None = None,
    may_step: bool = True,
    optional: Collection[str] = (),
) -> Plan:
    """Unless `may_step`, the plan lacks origins and some checks, and is not one to train by."""
    explicit = check_given(given, optional)
    algo, network = given.get("algo") or "auto", given.get("network")
    code = Code(
        None if algo == "auto" else find_algorithm(algo),
        network and find_code(network, "network"),
        given.get("optimizer"),
    )
    chosen = recipes.PRESETS.get(explicit.get("preset", ""), {}) | explicit
    # The wrappers as they were given: the settings keep only their names.
    options = chosen.get("env_kwargs"), chosen.get("sticky_actions"), given.get("wrappers")
    source = find_source(env, chosen.get("simulator"), *options)
    spaces = source.describe()
    eval_source = _eval_source(source, eval_env, spaces, *options)
    defaults = dict(source.defaults)
    if eval_env is not None and eval_source:
        defaults.pop("eval_every", None)
        defaults |= {k: v for k, v in eval_source.defaults.items() if k == "eval_max_steps"}
    if eval_source is None:
        explicit = {"eval_every": 0, **explicit}
    traits = bool(source.instance), type(source) is Source
    task = Task(spaces, _space_text(source, code), defaults, *traits)
    algorithm, ignored = resolve(explicit, task, code, optional)
    warnings = tuple(_trial(source, eval_source, algorithm, may_step))
    if may_step:
        task = replace(task, spaces=with_origins(source, spaces))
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
    figures = rehearse(plan.learner) if may_step else ()
    return replace(plan, record=record.model_copy(update={"figures": figures}))


def plan_stored(
    folder: RunFolder,
    steps: int | None = None,
    env: EnvLike | None = None,
    eval_env: EnvLike | None = None,
    algo: Algo | None = None,
    wrappers: Sequence[Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
) -> Plan:
    record = folder.record()
    s = record.settings
    if steps is not None:
        s = lengthened(s, validate(Settings, {"steps": steps}).steps)
        s = s.model_copy(update={"steps_cap": 0}) if s.steps_cap else s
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
    record = record.model_copy(update={"settings": s})
    plan = _checked(Plan(record, algorithm, code, source, eval_source, warnings))
    rehearse(plan.learner)
    return plan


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
