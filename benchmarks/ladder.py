"""The time to the field's published scores, on one core, beside the fastest peer's."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import peer, valuerl


class Rung(NamedTuple):
    env: str
    score: float
    algo: str  # The peer's.
    steps: int  # That its published result took.
    flags: tuple = ()
    seeds: int = 5


RUNGS = {
    "lander": Rung("LunarLander-v3", 200, "dqn", 100_000),
    "bipedal": Rung("BipedalWalker-v3", 298, "sac", 500_000),
    "hopper": Rung("Hopper-v5", 2_800, "sac", 1_000_000),
    "walker": Rung("Walker2d-v5", 4_500, "sac", 1_000_000),
    "cheetah": Rung("HalfCheetah-v5", 11_300, "sac", 1_000_000),
    "ant": Rung("Ant-v5", 4_600, "sac", 1_000_000),
    "humanoid": Rung("Humanoid-v5", 4_800, "sac", 1_000_000),
    "pong": Rung("ALE/Pong-v5", 18, "dqn", 1_500_000, ("--sticky-actions", 0), seeds=3),
}
FIRST_SEED = 500


def climb(rung, seed):
    """The whole command's time, and its policy's score on fresh episodes."""
    with tempfile.TemporaryDirectory() as run:
        words = "--out", run, "--seed", seed, "--stop-score", rung.score, *rung.flags
        result, seconds = valuerl("train", rung.env, *words)
    return {"seconds": seconds, "steps": result["steps"], "score": result["final"]["mean_return"]}


def peer_speeds(rung, python):
    """Steps a second, with the settings of the published result. SBX has no Atari network."""
    libraries = ["stable_baselines3", *([] if rung.env.startswith("ALE/") else ["sbx"])]
    job = {"measure": "published_speed", "env": rung.env, "algo": rung.algo}
    return {library: peer(python, job | {"library": library})[0] for library in libraries}


def row(rung, runs, speeds):
    """A seed that misses the score counts as never getting there."""
    times = [run["seconds"] if run["score"] >= rung.score else float("inf") for run in runs]
    ours, theirs = statistics.median(times), rung.steps / max(speeds.values())
    reached = f"{sum(run['score'] >= rung.score for run in runs)} of {len(runs)}"
    cells = rung.env, f"{rung.score:,}", reached, f"{ours:,.0f} s", f"{theirs:,.0f} s"
    return f"| {' | '.join(cells)} | {theirs / ours:.0f}× |", theirs / ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rungs", nargs="*", help=f"of {', '.join(RUNGS)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    parser.add_argument("--seeds", type=int, help="fewer than each rung's own")
    parser.add_argument("--out", type=Path, default="ladder", help="keeps each measurement")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)

    def kept(name, measure, *inputs):
        if not (file := arguments.out / f"{name}.json").exists():
            file.write_text(json.dumps(measure(*inputs)))
        return json.loads(file.read_text())

    print("| Task | Score | Seeds that reach it | valuerl | The peer, estimated | Ratio |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for name in arguments.rungs or RUNGS:
        rung = RUNGS[name]
        seeds = range(FIRST_SEED, FIRST_SEED + min(rung.seeds, arguments.seeds or rung.seeds))
        runs = [kept(f"{name}-{seed}", climb, rung, seed) for seed in seeds]
        text, ratio = row(rung, runs, kept(f"{name}-peers", peer_speeds, rung, arguments.peers))
        print(text, flush=True)
        ratios.append(ratio)
    print(f"Geometric mean: {statistics.geometric_mean(ratios) if all(ratios) else 0:.0f}×")
