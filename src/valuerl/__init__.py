"""Fast off-policy deep reinforcement learning, with numbers you can trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from valuerl.agents.algorithm import Algorithm as Algorithm
    from valuerl.agents.rule import Rule as Rule
    from valuerl.agents.rule import Values as Values
    from valuerl.envs.source import make_env as make_env
    from valuerl.envs.wrappers import ActionDisturb as ActionDisturb
    from valuerl.envs.wrappers import StateNoise as StateNoise
    from valuerl.errors import RunError as RunError
    from valuerl.errors import UsageError as UsageError
    from valuerl.evaluation.api import evaluate as evaluate
    from valuerl.evaluation.scores import Evaluation as Evaluation
    from valuerl.policy import Episode as Episode
    from valuerl.policy import Policy as Policy
    from valuerl.policy import load as load
    from valuerl.reports.build import report as report
    from valuerl.runs.api import Run as Run
    from valuerl.runs.api import drop_replay as drop_replay
    from valuerl.runs.api import resume as resume
    from valuerl.runs.api import train as train
    from valuerl.shipping.export import export as export
    from valuerl.shipping.record import record as record
    from valuerl.shipping.watch import watch as watch
    from valuerl.studies.api import study as study

# Imported on first use, so that `valuerl --help` and reports never wait for JAX.
_HOMES = {
    "ActionDisturb": "envs.wrappers",
    "Algorithm": "agents.algorithm",
    "Episode": "policy",
    "Evaluation": "evaluation.scores",
    "Policy": "policy",
    "Rule": "agents.rule",
    "Run": "runs.api",
    "RunError": "errors",
    "StateNoise": "envs.wrappers",
    "UsageError": "errors",
    "Values": "agents.rule",
    "drop_replay": "runs.api",
    "evaluate": "evaluation.api",
    "export": "shipping.export",
    "load": "policy",
    "make_env": "envs.source",
    "record": "shipping.record",
    "report": "reports.build",
    "resume": "runs.api",
    "study": "studies.api",
    "train": "runs.api",
    "watch": "shipping.watch",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("valuerl")
    if name not in _HOMES:
        raise AttributeError(f"module 'valuerl' has no attribute {name!r}")
    return getattr(import_module(f"valuerl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
