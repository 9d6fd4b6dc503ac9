"""Checking everything about a run before anything is written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from valuerl.agents.agent import Agent
from valuerl.agents.build import build_agent
from valuerl.agents.rules import Rule, import_rule, is_rule
from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.trial import check_wrappers, ignores_seed, shares_state, with_origins
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.api import check_fit
from valuerl.evaluation.playing import MOST_SLOTS
from valuerl.imports import check_stored_reference, import_extra
from valuerl.networks.convolution import has_large_images
from valuerl.policy import Conditions, load
from valuerl.seeds import Stream
from valuerl.settings import recipes
from valuerl.settings.environment import wrappings
from valuerl.settings.resolve import Resolved, Task, check_given, resolve
from valuerl.settings.schema import Settings, validate
from valuerl.spaces.described import Spaces
from valuerl.storage.folder import Record, RunFolder, package_versions
from valuerl.training.trainer import ring_for

Algo = str | type[Rule] | Rule


@dataclass(frozen=True)
class Plan:
    record: Record
    agent: Agent
    source: Source
    eval_source: Source | None
    warnings: tuple[str, ...] = ()  # For the user to see, and for the run to keep.

    @property
    def replay_bytes(self) -> int:
        return ring_for(self.record.settings, self.record.spaces).nbytes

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
    env: EnvLike, given: Mapping[str, Any], eval_env: EnvLike | None = None, may_step: bool = True
) -> Plan:
    """Unless `may_step`, the plan lacks origins and some checks, and is not one to train by."""
    rule, from_rule = _custom_rule(given.get("algo"))
    given = {**from_rule, **given, "algo": from_rule.get("algo", given.get("algo"))}
    explicit, _ = check_given(given, rule)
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
        given = {"eval_every": 0, **given}
    traits = bool(source.instance), type(source) is Source, spaces.actions.masked
    task = Task(_kind(spaces), spaces.actions.size, defaults, *traits)
    settings = resolve(given, task, rule)
    warnings = tuple(_trial(source, eval_source, spaces, settings, may_step))
    spaces = with_origins(source, spaces) if may_step else spaces
    record = Record(
        env=source.id,
        env_name=source.name,
        has_eval_env=eval_env is not None,
        protocol=(eval_source or source).protocol,
        solved_at=source.solved_at,
        settings=settings,
        spaces=spaces,
        versions=package_versions(),
    )
    agent = build_agent(settings, spaces, rule)
    return _checked(Plan(record, agent, source, eval_source, warnings))


def plan_stored(
    folder: RunFolder,
    steps: int | None,
    env: EnvLike | None,
    eval_env: EnvLike | None,
    algo: Algo | None,
    wrappers: Sequence[Any] | None = None,
) -> Plan:
    record = folder.record()
    s = record.settings
    if steps is not None:
        s = s.model_copy(update={"steps": validate(Settings, {"steps": steps}).steps})
    if env is None:
        if record.env is None:
            raise UsageError("This run trained on a function or an instance. Pass env= again.")
        check_stored_reference(env := record.env, folder.path, "env")
    if record.has_eval_env and eval_env is None:
        raise UsageError("This run has an evaluation environment of its own. Pass eval_env= again.")
    if algo is None:
        check_stored_reference(algo := s.algo, folder.path, "algo")
    rule, named = _custom_rule(algo)
    name = str(named.get("algo", algo))
    # A rule may have moved to another module.
    if name.partition(":")[1:] != s.algo.partition(":")[1:] or (rule is None and name != s.algo):
        raise UsageError(f"This run's algorithm is {s.algo}, and resume can't change it.")
    if rule:
        validate(rule, s.rule_settings)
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
    return _checked(
        Plan(
            record.model_copy(update={"settings": s}),
            build_agent(s, record.spaces, rule),
            source,
            _eval_source(source, eval_env, record.spaces, *options),
            warnings,
        )
    )


def _trial(
    source: Source, scored: Source | None, spaces: Spaces, s: Resolved, may_step: bool
) -> Iterator[str]:
    """Yields warnings, and refuses what would spoil the run."""
    evaluates = bool(s.eval_every or s.final_episodes)
    yield from check_wrappers(source, spaces, evaluates, may_step)
    if scored and scored is not source:
        yield from check_wrappers(scored, spaces, evaluates, may_step)
    if not may_step:
        return
    plays_episodes = scored is source and (evaluates or s.members > 1)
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
        before = load(folder.policy_file).conditions.fingerprint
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
    return [(w.reference.replace(":", ".").rpartition(".")[2], w.kwargs) for w in named]


def _checked(plan: Plan) -> Plan:
    s = plan.record.settings
    if plan.eval_source is None and (s.eval_every or s.final_episodes):
        raise UsageError("To evaluate while training on an instance, pass a second one: eval_env=.")
    if s.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    return plan


def _custom_rule(algo: Algo | None) -> tuple[type[Rule] | None, dict[str, Any]]:
    """A user's rule, with the settings that it brings."""
    if algo is None or isinstance(algo, str):
        return (import_rule(algo) if algo and ":" in algo else None), {}
    rule, fields = (type(algo), algo.model_dump()) if isinstance(algo, Rule) else (algo, {})
    if not is_rule(rule):
        raise UsageError("algo must be a name, or a subclass of valuerl.Rule that defines `value`.")
    return rule, {**fields, "algo": f"{rule.__module__}:{rule.__name__}"}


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


def _kind(spaces: Spaces) -> recipes.Kind:
    if spaces.actions.kind == "box":
        return "image-box" if spaces.has_images else "box"
    if spaces.has_images:
        return "image" if has_large_images(spaces) else "grid"
    return "tabular" if all(leaf.kind == "category" for leaf in spaces.leaves) else "vector"
