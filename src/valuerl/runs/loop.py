"""The one training loop. Runs that share it take each round together, and end or fail alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from valuerl.interrupts import Aborted, deferred_interrupts
from valuerl.runs.assignments import Assignment
from valuerl.runs.device import on_device
from valuerl.runs.plan import Plan
from valuerl.runs.runner import Runner
from valuerl.runtime import one_lapack_thread
from valuerl.training import trainee
from valuerl.training.trainer import Trainer


def run_together(assignments: Sequence[Assignment]) -> list[BaseException | None]:
    """Returns what stopped each run, if anything did. They must fit one `Trainer`."""
    errors: list[BaseException | None] = [None] * len(assignments)
    going: dict[int, Runner] = {}
    ending: dict[int, Runner] = {}

    def attempt(places: list[int], action: Callable[[], object]) -> None:
        """Its error ends these runs, before a further round can change their state."""
        try:
            if places:
                action()
        except Aborted:
            raise
        except BaseException as error:
            for place in places:
                errors[place] = error
                if runner := going.pop(place, None) or ending.get(place):
                    _salvage(runner, error)

    def begin(place: int) -> None:
        runner = Runner(assignments[place], trainer, place, poll, stack)
        runner.open()
        going[place] = runner

    def catch_up(place: int) -> None:
        if not going[place].wants_a_round():
            ending[place] = going.pop(place)

    def for_each(action: Callable[[int], object]) -> None:
        for place in list(going):
            attempt([place], partial(action, place))

    def for_all(action: Callable[[list[trainee.Trainee]], None]) -> None:
        attempt(list(going), partial(action, [runner.trainee for runner in going.values()]))

    plans = [one.plan for one in assignments]
    plan = max(plans, key=lambda plan: (_actions_of(plan), plan.replay_bytes))
    padded = any(_actions_of(other) < _actions_of(plan) for other in plans)
    with ExitStack() as stack:
        stack.enter_context(on_device(plan.record, plan.replay_bytes, len(assignments)))
        if plan.record.settings.optimizer == "soap":
            stack.enter_context(one_lapack_thread())
        poll = stack.enter_context(deferred_interrupts())
        trainer = Trainer(plan.learner, plan.source, len(assignments), stack, padded)
        stack.callback(trainer.release)
        for place in range(len(assignments)):
            attempt([place], partial(begin, place))
        while going:
            for_each(catch_up)
            for_all(trainee.collect)
            for_each(lambda place: going[place].count_round())
            for_all(trainee.learn)
        for place, runner in ending.items():
            attempt([place], runner.wait)
    return errors


def _actions_of(plan: Plan) -> int:
    return plan.algorithm.spaces.actions.size


def _salvage(runner: Runner, error: BaseException) -> None:
    try:
        runner.salvage(error)
    except Exception as failure:
        error.add_note(f"Saving the run failed too: {failure}")
