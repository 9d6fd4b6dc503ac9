"""What a run tells its listeners: the logs, TensorBoard, the display and the user's callback."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isnan
from typing import Any

from valuerl.evaluation.scores import Evaluation
from valuerl.runs.progress import Display
from valuerl.storage.logs import Logs
from valuerl.training.tally import Episode

Callback = Callable[[Evaluation], bool | None]


@dataclass(frozen=True)
class Stepped:
    step: int
    budget: int
    episodes: list[Episode]


@dataclass(frozen=True)
class Measured:
    step: int
    scheduled_step: int  # The same for every seed.
    seconds: float
    updates: int
    episodes: int
    means: dict[str, float]  # Since the last, by their columns in the log. NaN for none.


@dataclass(frozen=True)
class Evaluated:
    step: int
    scheduled_step: int
    seconds: float
    member: int
    result: Evaluation


@dataclass(frozen=True)
class Noted:
    text: str


Event = Stepped | Measured | Evaluated | Noted
Listener = Callable[[Event], bool | None]  # True asks the run to stop.


def to_logs(logs: Logs, event: Event) -> None:
    match event:
        case Stepped(episodes=episodes):
            logs.add("episodes", [(*x[:-1], *x.tracked) for x in episodes])
        case Measured(step, scheduled, seconds, updates, episode_count, means):
            logs.add("training", [(step, scheduled, updates, episode_count, *means.values())])
        case Evaluated(step, scheduled, seconds, member, result):
            logs.add("evaluations", [(step, scheduled, member, *row) for row in result.rows()])
    if isinstance(event, Measured | Evaluated):
        logs.add("timing", [(step, seconds)])
        logs.flush()


def to_tensorboard(board: Any, event: Event) -> None:
    values: dict[str, float | None]
    match event:
        case Measured(step, means=means):
            values = {f"training/{name}": mean for name, mean in means.items()}
        case Evaluated(step, result=result):
            values = {"evaluation/return": result.mean_return, "evaluation/q_bias": result.q_bias}
            values |= {f"evaluation/info.{key}": x for key, x in result.mean_tracked.items()}
        case _:
            return
    for name, value in values.items():
        if value is not None and not isnan(value):
            board.add_scalar(name, value, step)


def to_callback(callback: Callback, event: Event) -> bool | None:
    return isinstance(event, Evaluated) and callback(replace(event.result, step=event.step))


@dataclass
class ToDisplay:
    display: Display
    evaluates: bool
    status: str = ""

    def __call__(self, event: Event) -> None:
        match event:
            case Stepped(step, budget):
                self.display.update(step, budget, self.status)
            case Measured(episodes=episodes, means=means) if episodes and not self.evaluates:
                self.status = f"training return {means['return']:,.4g}"
            case Evaluated(result=result):
                self.status = f"score {result.mean_return:,.4g}"
            case Noted(text):
                self.display.say(text)
