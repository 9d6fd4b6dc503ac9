"""Ctrl-C and SIGTERM. The first waits until the run can save, and a second ends it at once."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from valuerl.envs.processes import kill_family

STOPPING = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 0.2  # `timeout` and its like send one SIGTERM twice: to us, and to our group.
GRACE_SECONDS = 2.0  # To clean up in, after a second signal.
_POLL: ContextVar[Callable[[], None] | None] = ContextVar("poll", default=None)
_SUPERVISED: ContextVar[bool] = ContextVar("supervised", default=False)
_LISTENERS: list[threading.Thread] = []


class Interrupted(KeyboardInterrupt):
    """The work stopped on a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Aborted(Interrupted):
    """A second signal. It can come between any two lines, so nothing may be saved after it."""


class _Signals:
    def __init__(self) -> None:
        self.first: int | None = None
        self._first_at = 0.0

    def insists(self, number: int) -> bool:
        """Count a signal. Returns whether it repeats an earlier request to stop."""
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
            return False
        return number != signal.SIGTERM or time.monotonic() - self._first_at > ECHO_SECONDS


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises Interrupted after a signal. A second one raises Aborted."""
    if outer := _POLL.get():  # A thread that was started in this context hears the same signals.
        yield outer
        return
    signals, supervised = _Signals(), _SUPERVISED.get()

    def note(number: int, frame: Any) -> None:
        if signals.insists(number) and not supervised:
            raise Aborted(number)

    def poll() -> None:
        if signals.first:
            raise Interrupted(signals.first)

    with ExitStack() as stack:
        stack.callback(_POLL.reset, _POLL.set(poll))
        stack.enter_context(_handling(STOPPING, note))
        stack.enter_context(_exiting_if_stuck())
        yield poll


@contextmanager
def supervised() -> Iterator[None]:
    """For a worker, which hears one signal twice: from its group and from its driver.

    Only the driver can count them, so it is the driver that kills the worker on a second.
    """
    token = _SUPERVISED.set(True)
    try:
        yield
    finally:
        _SUPERVISED.reset(token)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would kill the process on the spot, let it clean up as Ctrl-C does."""

    signals = _Signals()

    def stop(number: int, frame: Any) -> None:
        is_first = signals.first is None
        if signals.insists(number) or is_first:  # An echo must not cut the cleaning short.
            raise Interrupted(number)

    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(_handling([signal.SIGTERM], stop))
            stack.enter_context(_exiting_if_stuck())
        yield


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {n: signal.signal(n, handler) for n in numbers} if _in_main_thread() else {}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def _exiting_if_stuck() -> Iterator[None]:
    """A simulator that hangs in native code never lets a handler run, so a thread listens too."""
    interactive = hasattr(sys, "ps1")  # A prompt or a notebook has other work to lose.
    if interactive or _SUPERVISED.get() or not _in_main_thread():
        yield
        return
    hearing, telling = socket.socketpair()
    telling.setblocking(False)
    left = threading.Event()

    def listen() -> None:
        signals = _Signals()
        while number := hearing.recv(1)[0]:
            if number in STOPPING and signals.insists(number) and not left.wait(GRACE_SECONDS):
                kill_family(os.getpid())
                os._exit(128 + number)

    listener = threading.Thread(target=listen, daemon=True)
    with hearing, telling:
        listener.start()
        _LISTENERS.append(listener)
        previous = signal.set_wakeup_fd(telling.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            _LISTENERS.pop()
            left.set()
            telling.send(b"\0")
            listener.join()


def _forget_the_listener() -> None:
    """A forked child would tell its parent's listener of its own signals."""
    if _LISTENERS:
        signal.set_wakeup_fd(-1)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_the_listener)
