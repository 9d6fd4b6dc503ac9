"""Ending worker processes, whatever their environments are doing."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

CLOSING_SECONDS = 5  # For a worker to close its environments in.
_PR_SET_PDEATHSIG = 1


def kill_family(pid: int) -> None:
    """Kill all that a process started, and then the process, unless it is this one."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        if pid != os.getpid():
            process.kill()


def end_after(parent: int, grace_seconds: float) -> None:
    """Make sure that this process and all that it started end soon after the parent has."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        time.sleep(grace_seconds)
        kill_family(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":
        # Native code that hangs with the GIL stops that thread too. So the kernel signals the
        # parent's death, and C's alarm(signal number) as the handler ends us 10 seconds later.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGUSR1, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1)
