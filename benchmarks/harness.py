"""Running a measurement in a process of its own, on chosen cores."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))
SPEED_RUN = {"eval_every": 0, "warmup_steps": 0, "keep_replay": False}


def pinned(command, cores=1, env=None, cwd=None):
    """Returns the command's standard output and its wall time."""
    started = time.perf_counter()
    done = subprocess.run(
        ["taskset", "-c", ",".join(map(str, CORES[:cores])), *map(str, command)],
        env=os.environ | {"OMP_NUM_THREADS": str(cores)} | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout, time.perf_counter() - started


def valuerl(*words, **options):
    output, seconds = pinned([sys.executable, "-m", "valuerl", *words, "--json"], **options)
    return json.loads(output), seconds


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def timing(run):
    with Path(run, "timing.csv").open() as file:
        return [(int(row["step"]), float(row["seconds"])) for row in csv.DictReader(file)]


def our_speed(env, settings, cores=1):
    with tempfile.TemporaryDirectory() as run:
        valuerl("train", env, "--out", run, *flags(SPEED_RUN | settings), cores=cores)
        return speed_of(run)


def speed_of(run):
    """Steps a second, after the first quarter of the run."""
    rows = timing(run)
    (first, start), (last, end) = rows[len(rows) // 4], rows[-1]
    return (last - first) / (end - start)


def peer(python, job, cores=1, script="peers.py"):
    output, seconds = pinned([python, Path(__file__).with_name(script), json.dumps(job)], cores)
    return json.loads(output.splitlines()[-1]), seconds
