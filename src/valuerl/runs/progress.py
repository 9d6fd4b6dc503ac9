"""Progress on standard error: live in a terminal, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Any

SECONDS_BETWEEN_LINES = 10.0


class Display:
    """Shows nothing. Subclasses show what they are told."""

    def update(self, steps: int, total: int, status: str) -> None:
        pass

    def say(self, message: str) -> None:
        pass

    def close(self) -> None:
        pass


class Lines(Display):
    seconds_between = SECONDS_BETWEEN_LINES

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None
        self._shown_at = time.monotonic()

    def update(self, steps: int, total: int, status: str) -> None:
        now = time.monotonic()
        self._first = self._first or (now, steps)
        if now - self._shown_at < self.seconds_between or steps <= self._first[1]:
            return
        self._shown_at = now
        speed = (steps - self._first[1]) / (now - self._first[0])
        left = timedelta(seconds=round(max(0, total - steps) / speed))
        parts = (f"{steps:,}/{total:,} steps", status, f"{speed:,.0f} steps/s", f"{left} left")
        self._show(steps, total, "  ".join(filter(None, parts)))

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def _show(self, steps: int, total: int, text: str) -> None:
        self.say(text)


class Live(Lines):
    seconds_between = 0.2

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__()
        columns = BarColumn(20), TextColumn("{task.description}", markup=False)
        self._bar: Any = Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("starting", total=None)
        self._bar.start()

    def say(self, message: str) -> None:
        self._bar.console.print(message, markup=False, highlight=False, emoji=False)

    def close(self) -> None:
        self._bar.stop()

    def _show(self, steps: int, total: int, text: str) -> None:
        self._bar.update(self._task, completed=steps, total=total, description=text)


def display_for(progress: bool | Display) -> Display:
    if isinstance(progress, Display):
        return progress
    if not progress:
        return Display()
    return Live() if sys.stderr.isatty() else Lines()
