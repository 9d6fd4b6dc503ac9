"""Playing a run's episodes beside its training."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from valuerl.runs.assignments import Assignment
from valuerl.runtime import has_accelerator, on_this_device


def has_sideline(assignment: Assignment, runs: int) -> bool:
    """Only where no score can stop the run, so that its results don't depend on the clock.

    A user's code stays in the main thread: it may not be safe in another, and would hold the GIL.
    """
    plan, s = assignment.plan, assignment.plan.record.settings
    source = plan.eval_source
    is_native = source is not None and not (source.is_copied_in_python or source.instance)
    is_unheeded = not (assignment.callback or plan.baseline) and s.stop_score is None
    return is_native and is_unheeded and (runs > 1 or has_accelerator())


class Sideline:
    """A thread for one task at a time."""

    def __init__(self, poll: Callable[[], None]) -> None:
        self._poll, self._thread, self._is_closed = poll, ThreadPoolExecutor(1), False
        self._task: Future[Any] | None = None

    @property
    def is_done(self) -> bool:
        return self._task is not None and self._task.done()

    def start(self, task: Callable[..., Any], *arguments: Any) -> None:
        self._task = self._thread.submit(on_this_device(task), *arguments)

    def succeeds(self) -> bool:
        """Waits for the task, and doesn't raise its error."""
        return self._task is not None and self._task.exception() is None

    def result(self) -> Any:
        """Waits for the task, and raises its error. None without a task."""
        task, self._task = self._task, None
        return task and task.result()

    def poll(self) -> None:
        """For the task to call at each step."""
        self._poll()
        if self._is_closed:
            raise CancelledError

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()
