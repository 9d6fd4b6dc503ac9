"""An environment that hangs in a worker leaves no process behind."""

import signal
import subprocess
import sys

import psutil
import pytest

HANGING = """
import ctypes, subprocess, sys, time
from contextlib import closing
import gymnasium as gym, numpy as np
from valuerl.envs import pool, source
from valuerl.interrupts import deferred_interrupts

class Hanging(gym.Wrapper):
    def step(self, action, holding_the_gil=sys.argv[1] == "native"):
        if not holding_the_gil:
            subprocess.Popen(["sleep", "100"])
        print("hanging", flush=True)
        while True:
            ctypes.PyDLL(None).sleep(100) if holding_the_gil else time.sleep(100)

found = source.find_source(lambda: Hanging(gym.make("CartPole-v1")))
with deferred_interrupts(), closing(found.episode_pool(1, found.describe(), 1)) as workers:
    workers.begin(pool.EpisodeSeeds(0, 0, 0, 1))
    while True:
        workers.step(np.zeros(1, int))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of a parent's death.")
def test_no_process_outlives_a_second_signal_or_a_killed_parent():
    cases = [
        ("native", [signal.SIGKILL]),  # The slowest to end comes first.
        ("python", [signal.SIGKILL]),
        ("python", [signal.SIGTERM, signal.SIGINT]),
    ]
    family = []
    try:
        for hang, signals in cases:  # They wait for their ends side by side.
            command = [sys.executable, "-c", HANGING, hang]
            parent = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            family.append(parent)
            with parent.stdout:
                assert parent.stdout.readline() == b"hanging\n"
            family += parent.children(recursive=True)
            for number in signals:
                parent.send_signal(number)
    finally:
        _, alive = psutil.wait_procs(family, timeout=40)
        left = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        for process in left:
            process.kill()
    assert len(family) >= 8 and not left
