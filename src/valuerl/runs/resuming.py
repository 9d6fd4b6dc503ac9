"""The plan of a stored run, which refuses whatever differs from how the run began."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import Algo, built_in, find_algorithm, name_of
from valuerl.agents.optimizers import by_optax_name
from valuerl.agents.resolve import Code, Task, bind
from valuerl.envs.base import Source
from valuerl.envs.source import EnvLike, find_source
from valuerl.envs.wrapping import check_stored_wrappers
from valuerl.errors import UsageError
from valuerl.evaluation.api import check_fit
from valuerl.imports import check_stored_reference, find_code, find_stored_code, short_name
from valuerl.policy import stored_conditions
from valuerl.runs.budget import lengthened
from valuerl.runs.head_start import Start, log_again
from valuerl.runs.plan import Plan, find_eval_source, readied, space_text
from valuerl.settings import recipes
from valuerl.settings.environment import wrappings
from valuerl.settings.schema import Settings, validate
from valuerl.storage.folder import RunFolder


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
        task = Task(record.spaces, space_text(None, record.spaces, code))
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
    task = Task(record.spaces, space_text(source, record.spaces, code))
    algorithm = bind(code.algo or built_in(s.builds_on), s.in_use(), task, code)
    eval_source = find_eval_source(source, eval_env, record.spaces, *options)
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
    ready = readied(plan, log, start, baseline or s.baseline, may_step=True)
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
