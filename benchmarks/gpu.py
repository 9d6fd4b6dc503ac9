"""The runs of `mutual-atari` on a GPU: together, alone, beside ALE alone and beside PyTorch.

Each part is sized to end within ten minutes. `--rehearse` runs tiny ones, to try this on a CPU.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from compare import PAPER_A
from harness import CORES, our_speed, peer, timing, valuerl

from valuerl.envs.atari import start_games
from valuerl.runs.plan import plan_new

PRECISIONS = ["float32", "tf32", "bfloat16"]
LONGEST_START = 240  # Seconds, to compile and to warm up.


class Scale(NamedTuple):
    games: list
    seeds: int
    settings: dict
    seconds: float  # Of training, once it learns.
    random_steps: int  # For the updates alone to draw from.
    rounds: int  # Of those updates.
    pong: dict

    @property
    def runs(self):
        return [(game, seed) for seed in range(self.seeds) for game in self.games]

    @property
    def lone(self):
        return self._replace(games=self.games[-1:], seeds=1, seconds=self.seconds / 2)


GAMES = ["ALE/AirRaid-v5", "ALE/Enduro-v5", "ALE/Seaquest-v5"]
PAPER = {"preset": "mutual-paper", "precision": "float32", "log_every": 4_000}
PONG = {"envs": ["ALE/Pong-v5"], "sticky_actions": 0, "eval_every": 0, "final_episodes": 3}
FULL = Scale(GAMES, 3, PAPER, 150, 2_000, 125, PONG | {"seeds": 4, "steps": 200_000})
TINY = {"num_envs": 2, "round_steps": 8, "batch_size": 2, "replay_size": 2_000, "warmup_steps": 16}
SHORT_GAME = {"env_kwargs": {"max_num_frames_per_episode": 100}, "final_episodes": 1}
SHORT_PONG = PONG | TINY | SHORT_GAME | {"algo": "dqn", "seeds": 1, "steps": 32}
REHEARSAL = Scale(GAMES[:2], 1, PAPER | TINY | {"log_every": 8}, 4, 16, 2, SHORT_PONG)


def show(what, speed):
    print(f"{what}: {speed:,.0f} steps a second", flush=True)


def planned(scale):
    """Each run's keywords for ALE, and the settings that they share."""
    plans = {game: plan_new(game, scale.settings, may_step=False) for game in scale.games}
    settings = plans[scale.games[0]].record.settings.in_use()
    return [plans[game].source.options for game, _ in scale.runs], settings


def write_study(folder, content):
    def as_toml(x):
        pairs = type(x) is dict and ", ".join(f"{key} = {as_toml(x[key])}" for key in x)
        return f"{{{pairs}}}" if pairs else json.dumps(x)

    file = Path(folder, "gpu.toml")
    file.write_text("".join(f"{name} = {as_toml(x)}\n" for name, x in content.items()))
    return file


def ale(scale, _):
    """Random actions, and no pool waits for another."""
    games, s = planned(scale)
    pools = [start_games(game, list(range(s["num_envs"])))[0] for game in games]

    def play(pool):
        started, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < scale.seconds / 10:
            pool.step(np.random.randint(pool.single_action_space.n, size=pool.num_envs))
            steps += pool.num_envs
        return steps / seconds

    with ThreadPoolExecutor(len(pools)) as threads:
        show(f"ALE alone, {len(pools)} pools", sum(threads.map(play, pools)))


def group(scale, _):
    """The real study of one variant, with whole replays, until it is stopped."""
    warmup = planned(scale)[1]["warmup_steps"]

    def learning(scratch):
        runs = (file.parent for file in Path(scratch).glob("studies/gpu/runs/*/timing.csv"))
        # An evaluation's row may come late. The first row after the warm-up has compiled it all.
        rows = (sorted(dict(x for x in timing(run) if x[0] > warmup).items()) for run in runs)
        return [np.array(each) for each in rows if len(each) > 1]

    with tempfile.TemporaryDirectory() as scratch:
        file = write_study(scratch, scale.settings | {"envs": scale.games, "seeds": scale.seeds})
        command = [sys.executable, "-m", "valuerl", "study", file]
        with subprocess.Popen(command, cwd=scratch) as study:
            deadline = time.monotonic() + LONGEST_START
            while not learning(scratch) and study.poll() is None and time.monotonic() < deadline:
                time.sleep(1)
            time.sleep(scale.seconds if learning(scratch) else 0)
            runs = learning(scratch)
            study.terminate()
    if not runs:
        sys.exit("No run came to learn.")
    what = f"valuerl, {len(runs)} of {len(scale.runs)} runs at once"
    overall = sum(np.divide(*(rows[-1] - rows[0])) for rows in runs)
    usual = sum(np.median(np.divide(*np.diff(rows, axis=0).T)) for rows in runs)
    show(f"{what}, with evaluations and checkpoints", overall)
    show(f"{what}, in the median stretch", usual)


def lone(scale, python):
    group(scale.lone, python)


def pytorch(scale, python):
    for each in (scale, scale.lone):
        games, settings = planned(each)
        settings["replay_size"] //= 2 * len(games)  # Enough for its seconds.
        job = {"games": games, "settings": settings, "seconds": scale.seconds / 7}
        show(f"PyTorch, {len(games)} at once", peer(python, job, len(CORES), "torch_loop.py")[0])


def updates_alone(scale, cases, rounds, options=None):
    job = {"runs": scale.runs, "settings": scale.settings, "steps": scale.random_steps}
    job |= {"rounds": rounds, "cases": cases, "options": options or {}}
    rows = peer(sys.executable, job, len(CORES), "gpu_updates.py")[0]
    steps = len(scale.runs) * planned(scale)[1]["steps_per_update"]
    return [(steps / seconds, *rest) for seconds, *rest in rows]


def precision(scale, _):
    """A precision is harmless if it moves Q less than other batches do."""
    names = [*PRECISIONS, "float32, on other batches"]
    rows = updates_alone(scale, [*((x, 0) for x in PRECISIONS), ("float32", 1)], scale.rounds)
    print("| Precision | Steps a second that the updates allow | Loss | Gap in Q | Same action |")
    print("|---|---|---|---|---|")
    for name, row in zip(names, rows, strict=True):
        print("| {} | {:,.0f} | {:.5g} | {:.2%} | {:.0%} |".format(name, *row), flush=True)


def learning(scale, _):
    """Whole runs of Pong in each precision."""
    with tempfile.TemporaryDirectory() as scratch:
        file = write_study(scratch, scale.pong | {"grid": {"precision": PRECISIONS}})
        valuerl("study", file, cores=len(CORES), cwd=scratch)
        with Path(scratch, "studies/gpu/scores.csv").open(encoding="utf-8-sig") as scores:
            for row in csv.DictReader(scores):
                print("Pong, {variant}, seed {seed}: {final_return}".format(**row), flush=True)


def compiler(scale, _):
    """What XLA's other options would give the updates."""
    case, flags = [(scale.settings["precision"], 0)], os.environ.get("XLA_FLAGS", "")
    graphs = "--xla_gpu_graph_min_graph_size=1 --xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL"
    for name, more, options in [
        ("as they are", "", {}),
        ("not repeatable", "", {"xla_gpu_deterministic_ops": False}),
        ("loops in command buffers", graphs, {}),
    ]:
        os.environ["XLA_FLAGS"] = f"{flags} {more}".strip()
        for each in (scale, scale.lone):
            ((speed, *_),) = updates_alone(each, case, min(20, scale.rounds), options)
            show(f"The updates of {len(each.runs)} at once, {name}, allow", speed)
    os.environ["XLA_FLAGS"] = flags


def small(*_):
    """What `device = "auto"` rests on. It needs a GPU."""
    for hidden in ([128, 128], [256, 256]):
        settings = PAPER_A | {"hidden": hidden, "steps_per_update": 4, "steps": 12_000}
        for device in ("cpu", "gpu"):
            speed = our_speed("LunarLander-v3", settings | {"device": device}, 2)
            show(f"LunarLander with {hidden} on the {device}", speed)


PARTS = {x.__name__: x for x in (ale, group, lone, pytorch, precision, learning, compiler, small)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}. Default: the first four")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--num-envs", type=int, help="for each run, in place of the preset's")
    parser.add_argument("--seconds", type=float, default=FULL.seconds, help="of a group's training")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if unknown := {*arguments.parts} - PARTS.keys():
        parser.error(f"There is no part {min(unknown)}.")
    scale = REHEARSAL if arguments.rehearse else FULL._replace(seconds=arguments.seconds)
    scale.settings["precision"] = arguments.precision
    if arguments.num_envs:
        scale.settings["num_envs"] = arguments.num_envs
    print(f"JAX {metadata.version('jax')}, {len(CORES)} cores, {scale.settings}", flush=True)
    for part in arguments.parts or list(PARTS)[:4]:
        PARTS[part](scale, arguments.peers)
