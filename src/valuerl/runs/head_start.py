"""What a run may begin with: a log, and a stored policy."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from valuerl.agents import catalog
from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import State
from valuerl.agents.models import BoxModel
from valuerl.agents.resolve import Task
from valuerl.data.flat import action_names, choices_by_column, mismatch, ranges
from valuerl.data.log import Log
from valuerl.errors import UsageError
from valuerl.figures import counted, number
from valuerl.networks.convolution import has_large_images
from valuerl.networks.heads import ScalarHead
from valuerl.policy import Policy, opened
from valuerl.runtime import on_cpu, start_jax
from valuerl.settings import recipes
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Settings, validate
from valuerl.spaces.described import Spaces
from valuerl.storage.folder import Record, RunFolder
from valuerl.training.warm_start import with_weights


@dataclass(frozen=True)
class Start:
    policy: Policy
    settings: Recipe  # Of its run, unless it is a lone file.

    @staticmethod
    def open(path: Any, network: Any = None, algo: Any = None) -> "Start":
        policy = opened(validate(Settings, {"init": path}).init or "", network, algo)
        folder = policy.file and RunFolder(policy.file.parent)
        in_run = folder and policy.file == folder.policy_file and folder.record_file.exists()
        return Start(policy, folder.record().settings.in_use() if folder and in_run else {})

    def with_its_code(self, given: Mapping[str, Any], offline: bool) -> Recipe:
        """The stored algorithm and network, unless the user names them again."""
        a, algo = self.policy.model.architecture, self.settings.get("algo", "auto")
        if ":" in algo and not given.get("algo"):
            raise UsageError(
                f"init's policy was trained by {algo}. Give that, or another, as algo."
            )
        own = {"algo": a.family if ":" in a.family else "auto" if offline else algo}
        return own | {"network": a.network, "memory": a.memory or None} | {**given}

    def fitted(self, spaces: Spaces | None, name: str) -> Spaces:
        """With the policy's origins, from which its weights count."""
        own = self.policy.spaces
        if spaces and (reason := mismatch(own, spaces)):
            raise UsageError(f"init's policy doesn't fit {name}: {reason}.")
        if spaces is None:
            return replace(own, tracked=())
        pairs = zip(own.leaves, spaces.leaves, strict=True)
        return replace(spaces, leaves=tuple(a if a.origin else b for a, b in pairs))

    def defaults(self) -> Recipe:
        """All that decides what the weights mean."""
        a, conditions = self.policy.model.architecture, self.policy.conditions
        known = {*Settings.model_fields, *catalog.built_in_fields()}
        known -= {"network", "memory", "memory_size"}
        shape = {x.name: getattr(a, x.name) for x in fields(a) if x.name in known}
        heads = "members distribution atoms value_min value_max value_spacing alpha trace n_step"
        heads += " joint_actions memory_span"
        kept = {name: self.settings[name] for name in heads.split() if name in self.settings}
        if a.spaces.choices and a.spaces.choices.factored:  # A lone file has no settings to say so.
            kept.setdefault("joint_actions", 1)
        kept |= {"memory_size": a.memory_size} if a.memory == "gru" else {}
        return shape | kept | {"gamma": conditions.gamma, "clip_rewards": conditions.clip_rewards}

    def is_of(self, algo: str) -> bool:
        """Whether that algorithm has this class of model, with no soft values or distribution."""
        a = self.policy.model.architecture
        is_plain = getattr(a, "head", ScalarHead("")).kind == "scalar"
        is_plain &= not a.soft or isinstance(self.policy.model, BoxModel)
        return is_plain and catalog.built_in(algo).learns is type(self.policy.model)


def begin_with(given: Mapping[str, Any], has_env: bool) -> tuple[Recipe, Start | None]:
    """The given settings, with those that follow from `data` and `init`."""
    given = {name: value for name, value in given.items() if value is not None}
    offline = validate(Settings, {"offline": given.get("offline", not has_env)}).offline
    if "data" not in given and not has_env:
        raise UsageError("Give an environment to train on, or a log as data.")
    if not has_env and not offline:
        raise UsageError("Without an environment there are no new steps, so offline can't be off.")
    given |= {} if has_env else {"offline": True}
    if "init" not in given:
        return given, None
    start = Start.open(given["init"], given.get("network"), given.get("algo"))
    return start.with_its_code(given, offline), start


def log_of(given: Mapping[str, Any], explicit: Recipe, spaces: Spaces | None) -> Log | None:
    if "data" not in explicit:
        return None
    from valuerl.data.reading import TABLE_SETTINGS, read_log  # Only now is pandas needed.

    options = {name: explicit[name] for name in TABLE_SETTINGS if name in explicit}
    return read_log(given["data"], validate(Settings, options), spaces)


def log_again(record: Record, data: Any) -> Log | None:
    s = record.settings
    if s.data is None and data is not None:
        raise UsageError("This run has no log, and resume can't add one. Train anew, with init.")
    if data is None and s.data and s.data.startswith("<"):
        raise UsageError(f"This run learns from a {s.data.strip('<>')}. Pass data= again.")
    spaces = replace(record.spaces, tracked=())
    log = log_of({"data": s.data if data is None else data}, s.in_use(), spaces)
    if log and log.digest != record.log_digest:
        raise UsageError(
            "The log has changed since this run began. Give it as it was, with --data. To learn "
            "from the new one, train anew with --init."
        )
    return log


def name_of_log(data: str) -> str:
    return (
        data.removeprefix("minari:") if data.startswith("minari:") else Path(data.strip("<>")).name
    )


def check_weights(algorithm: Algorithm, start: Start) -> None:
    start_jax(wide=has_large_images(algorithm.spaces))
    with on_cpu():
        fresh = State(algorithm.create_model(np.random.default_rng(0)), (), None)
        try:
            with_weights(fresh, start.policy.model)
        except UsageError as error:
            if start.settings:
                raise
            raise UsageError(
                f"{error} A lone policy file doesn't tell its algorithm. Give the run's folder, or "
                "algo and its settings as that run had them."
            ) from None


def with_head_start(task: Task, explicit: Recipe, log: Log | None, start: Start | None) -> Task:
    """The task, with the defaults and the `auto` that follow from a log and a stored policy."""
    defaults, auto = dict(task.defaults), None
    if log and explicit.get("offline"):
        defaults.pop("eval_every", None)  # No training is in the way of scoring on an instance.
        defaults |= recipes.offline(log.transitions, task.spaces.actions.kind != "discrete")
        defaults |= {} if task.has_env else {"eval_every": 0}
        auto = {"builds_on": recipes.OFFLINE_AUTO[task.spaces.actions.kind]}
    elif log:
        defaults |= recipes.WITH_A_LOG
    if start:
        defaults |= start.defaults()
    is_auto = explicit.get("algo", "auto") == "auto"
    if start and auto and is_auto:
        if not issubclass(catalog.built_in(auto["builds_on"]).learns, type(start.policy.model)):
            raise UsageError(
                f"From a log alone, auto is {auto['builds_on']}, which has no place for the "
                "networks of init's policy. Train without init."
            )
    elif start and not auto:
        defaults |= recipes.WARM
        if is_auto and not start.is_of(task.usual_auto["builds_on"]):
            family = start.settings.get("builds_on", start.policy.model.architecture.family)
            auto = {"builds_on": family, "keep": "recent"}
        elif is_auto:
            defaults |= recipes.WARM_AUTO.get(task.kind, {})
    return replace(task, defaults=defaults, auto=auto)


def describe_log(log: Log) -> str:
    """What was read, so that a column in the wrong role shows at once."""
    terms, actions = log.spaces.terms, log.spaces.actions
    text = (
        f"The log has {counted(log.transitions, 'step')} in {counted(len(log.starts), 'episode')}."
    )
    if terms is None:
        return text
    choices, each = choices_by_column(log.spaces), []
    for name, (low, high, _) in zip(action_names(actions), ranges(actions), strict=True):
        if name in choices:
            each.append(f"{name} is one of {_some(choices[name])}")
        else:
            each.append(f"{name} is an amount from {number(low)} to {number(high)}")
    return f"{text} The observation is {_some(terms.columns)}; {'; '.join(each[:8])}."


def _some(values: Any, most: int = 16) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(str, values[:most])) + more
