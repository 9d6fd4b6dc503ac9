"""Ctrl-C and SIGTERM, put off until the run can save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_RECEIVED: ContextVar[list[int] | None] = ContextVar("received", default=None)


class Interrupted(KeyboardInterrupt):
    """The run stopped on a signal, at a point from which it can be saved."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises Interrupted after a signal. A second Ctrl-C acts at once."""
    outer = _RECEIVED.get()  # A thread that was started in this context hears the same signals.
    received = [] if outer is None else outer
    token = _RECEIVED.set(received)

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def poll() -> None:
        if received:
            raise Interrupted(received[0])

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield poll
    finally:
        _RECEIVED.reset(token)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
