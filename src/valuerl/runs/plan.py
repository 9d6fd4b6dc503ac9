"""Checking everything about a run before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from valuerl.agents.agent import Agent
from valuerl.agents.build import build_agent
from valuerl.agents.rules import Rule, import_rule, is_rule
from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.errors import UsageError
from valuerl.imports import check_stored_reference, import_extra
from valuerl.runs.device import has_large_images
from valuerl.runs.folder import Record, RunFolder, package_versions
from valuerl.runs.policy import Conditions
from valuerl.runs.scoring import check_fit
from valuerl.settings import recipes
from valuerl.settings.resolve import Task, check_given, resolve
from valuerl.settings.schema import Settings, validate
from valuerl.spaces.described import Spaces
from valuerl.training.trainer import ring_for

Algo = str | type[Rule] | Rule


@dataclass(frozen=True)
class Plan:
    record: Record
    agent: Agent
    source: Source
    eval_source: Source | None

    @property
    def replay_bytes(self) -> int:
        return ring_for(self.record.settings, self.record.spaces).nbytes

    @property
    def conditions(self) -> Conditions:
        s = self.record.settings
        names = {
            "simulator",
            "env_kwargs",
            "gamma",
            "clip_rewards",
            "eval_epsilon",
            "eval_max_steps",
        }
        sticky = s.in_use().get("sticky_actions")
        return Conditions(self.record.env, sticky_actions=sticky, **s.model_dump(include=names))


def plan_new(env: EnvLike, given: Mapping[str, Any], eval_env: EnvLike | None = None) -> Plan:
    rule, from_rule = _custom_rule(given.get("algo"))
    given = {**from_rule, **given, "algo": from_rule.get("algo", given.get("algo"))}
    explicit, _ = check_given(given, rule)
    chosen = recipes.PRESETS.get(explicit.get("preset", ""), {}) | explicit
    options = chosen.get("env_kwargs"), chosen.get("sticky_actions")
    source = find_source(env, chosen.get("simulator"), *options)
    spaces = source.describe()
    eval_source = _eval_source(source, eval_env, spaces, *options)
    defaults = dict(source.defaults)
    if eval_env is not None and eval_source:
        defaults.pop("eval_every", None)
        defaults |= {k: v for k, v in eval_source.defaults.items() if k == "eval_max_steps"}
    if eval_source is None:
        given = {"eval_every": 0, **given}
    task = Task(
        _kind(spaces), spaces.actions.size, defaults, bool(source.instance), type(source) is Source
    )
    settings = resolve(given, task, rule)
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
    return _checked(Plan(record, build_agent(settings, spaces, rule), source, eval_source))


def plan_stored(
    folder: RunFolder,
    steps: int | None,
    env: EnvLike | None,
    eval_env: EnvLike | None,
    algo: Algo | None,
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
    options = s.env_kwargs, s.in_use().get("sticky_actions")
    source = find_source(env, s.simulator, *options)
    if source.id and record.env and source.name != record.env_name:
        raise UsageError(f"This run trained on {record.env_name}, and resume can't change that.")
    if source.instance and s.num_envs > 1:
        raise UsageError(f"This run has {s.num_envs} environments. Pass a function that makes one.")
    check_fit(record.spaces, source)
    return _checked(
        Plan(
            record.model_copy(update={"settings": s}),
            build_agent(s, record.spaces, rule),
            source,
            _eval_source(source, eval_env, record.spaces, *options),
        )
    )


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
    source: Source, eval_env: EnvLike | None, spaces: Spaces, kwargs: Any, sticky: float | None
) -> Source | None:
    if eval_env is None:
        return None if source.instance else source
    found = find_source(eval_env, None, kwargs if eval_env == source.id else None, sticky)
    if found.instance and source.instance and found.instance.unwrapped is source.instance.unwrapped:
        raise UsageError("eval_env must be a second instance: evaluating would reset training's.")
    check_fit(spaces, found)
    return found


def _kind(spaces: Spaces) -> recipes.Kind:
    if spaces.actions.kind == "box":
        return "box"
    if spaces.has_images:
        return "image" if has_large_images(spaces) else "grid"
    return "tabular" if all(leaf.kind == "category" for leaf in spaces.leaves) else "vector"
