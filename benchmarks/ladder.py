"""The time to the field's published scores, on one core, beside the fastest peer's.

Only the stage `times` reads a clock, so only it needs a quiet machine. A seed repeats, so that
stage runs the median seed again.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from harness import peer, valuerl


class Rung(NamedTuple):
    env: str
    score: float
    algo: str  # The peer's.
    steps: int  # That its published result took.
    peer_seeds: int = 0  # That the peer really climbs.
    peer_cap: int = 0  # The steps after which such a seed is given up.
    flags: tuple = ()
    seeds: range = range(920, 925)
    cap: int = 1_024_000  # A seed is then given up. It changes nothing before that.
    goes_on: bool = False  # Past the score, to see whether it collapses.


RUNGS = {
    "lander": Rung("LunarLander-v3", 200, "dqn", 100_000, peer_seeds=3, peer_cap=100_000),
    "bipedal": Rung("BipedalWalker-v3", 298, "sac", 500_000, peer_seeds=1, peer_cap=300_000),
    "hopper": Rung(
        "Hopper-v5", 2_800, "sac", 1_000_000, peer_seeds=1, peer_cap=300_000, goes_on=True
    ),
    "walker": Rung("Walker2d-v5", 4_500, "sac", 1_000_000, goes_on=True),
    "cheetah": Rung(
        "HalfCheetah-v5",
        11_300,
        "sac",
        1_000_000,
        cap=1_536_000,
        seeds=range(910, 915),
        goes_on=True,
    ),
    "ant": Rung("Ant-v5", 4_600, "sac", 1_000_000, seeds=range(900, 905), goes_on=True),
    "humanoid": Rung("Humanoid-v5", 4_800, "sac", 1_000_000, seeds=range(910, 915), goes_on=True),
    "pong": Rung(
        "ALE/Pong-v5", 18, "dqn", 1_500_000, flags=("--sticky-actions", 0), seeds=range(800, 803)
    ),
}
BEYOND = 128_000  # The most steps that a run goes on for. Otherwise, half as many as it has taken.
STAGES = ("seeds", "peer_seeds", "times", "peer_scores")


@dataclass(frozen=True)
class Climb:
    """One rung's measurements. Each is made once, and kept in `out`."""

    name: str
    rung: Rung
    out: Path
    python: str
    brief: bool = False  # Then the peer is only timed, and its climbs count if they are there.

    def seeds(self):
        """A rung is given up once two seeds have missed."""
        runs = []
        for seed in self.rung.seeds:
            runs.append(self._kept(seed, lambda seed=seed: self._climb(seed)))
            if sum(not self.reaches(run) for run in runs) == 2:
                break
        return runs

    def peer_seeds(self):
        rung = self.rung
        job = {"score": rung.score, "steps": rung.steps, "most_steps": rung.peer_cap}
        return [
            self._kept(f"peer-{k}", lambda k=k: self._peer("climb", rung.algo, seed=k, **job))
            for k in range(rung.peer_seeds)
            if not self.brief or self._file(f"peer-{k}").exists()
        ]

    def times(self):
        """Our seconds, and the peers' steps a second."""
        by_steps = sorted(self.seeds(), key=lambda run: (not self.reaches(run), run["steps"]))
        median = by_steps[len(by_steps) // 2]
        if not self.reaches(median):
            return math.inf, {}
        speeds = {
            algo: self._kept(f"speed-{algo}", lambda algo=algo: self._peer("published_speed", algo))
            for algo in (self.rung.algo, "ppo")[: 1 if self.brief else 2]
        }
        return self._kept("seconds", lambda: self._seconds(median["seed"])), speeds

    def peer_scores(self):
        """After the steps that they make in our time."""
        seconds, speeds = self.times()

        def score(algo):
            return self._peer("score_after", algo, steps=round(seconds * speeds[algo]))

        return [self._kept(f"score-{algo}", lambda algo=algo: score(algo)) for algo in speeds]

    def reaches(self, run):
        return run["score"] is not None and run["score"] >= self.rung.score

    def ratio(self):
        """How much sooner, and what kind of figure that is."""
        (seconds, speeds), runs = self.times(), self.peer_seeds()
        if not speeds:
            return 0.0, "missed"
        steps, kind = self.rung.steps, "estimated"
        if runs:
            steps = statistics.median(x["steps"] if self.reaches(x) else math.inf for x in runs)
            kind = "measured" if steps < math.inf else "at least"
            steps = min(steps, self.rung.peer_cap)
        return steps / speeds[self.rung.algo] / seconds, kind

    def row(self):
        runs, (ratio, kind), (seconds, _) = self.seeds(), self.ratio(), self.times()
        steps = sorted(round(run["steps"] / 1000) for run in runs)
        cells = [
            self.rung.env,
            f"{self.rung.score:,}",
            f"{sum(map(self.reaches, runs))} of {len(runs)}",
            f"{steps[0]:,}k to {steps[-1]:,}k",
            " ".join(f"{run['last_of_best']:.0%}" for run in runs if "last_of_best" in run),
        ]
        if ratio:
            cells += f"{seconds:,.1f} s", f"{ratio * seconds:,.0f} s", f"{ratio:.0f}×, {kind}"
        if ratio and not self.brief:
            cells += (f"{score:,.0f}" for score in self.peer_scores())
        return f"| {' | '.join(cells)} |"

    def _train(self, seed, run):
        """The policy's score on fresh episodes, and the whole command's time."""
        words = "--out", run, "--seed", seed, "--stop-score", self.rung.score, *self.rung.flags
        result, seconds = valuerl("train", self.rung.env, *words, "--steps-cap", self.rung.cap)
        score = result["final"]["mean_return"]
        return {"seed": seed, "steps": result["steps"], "score": score}, seconds

    def _climb(self, seed):
        with tempfile.TemporaryDirectory() as run:
            outcome, _ = self._train(seed, run)
            if self.rung.goes_on:
                outcome["last_of_best"] = last_of_best(run, outcome["steps"], self.rung.cap)
        return outcome

    def _seconds(self, seed):
        with tempfile.TemporaryDirectory() as run:
            return self._train(seed, run)[1]

    def _peer(self, measure, algo, **job):
        """SBX is the faster peer, but has no Atari network."""
        library = "stable_baselines3" if self.rung.env.startswith("ALE/") else "sbx"
        job |= {"measure": measure, "library": library, "env": self.rung.env, "algo": algo}
        return peer(self.python, job)[0]

    def _file(self, name):
        return self.out / f"{self.name}-{name}.json"

    def _kept(self, name, measure):
        if not (file := self._file(name)).exists():
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())


def last_of_best(run, steps, cap):
    """Trains on with no score to stop at. Gives the last evaluation as a share of the best."""
    file = Path(run, "run.json")
    record = json.loads(file.read_text())
    record["settings"].pop("stop_score")
    file.write_text(json.dumps(record))
    if steps < cap:
        valuerl("resume", run, "--steps", steps + min(BEYOND, steps // 2))
    means = pd.read_csv(Path(run, "evaluations.csv")).groupby("step")["return"].mean()
    return means.iloc[-1] / means.max()


def draw(climbs, file):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for y, climb in enumerate(climbs):
        (ratio, kind), (ours, _) = climb.ratio(), climb.times()
        if not ratio:
            axes.text(0.02, y, "not reached", transform=axes.get_yaxis_transform(), va="center")
            continue
        axes.plot([ours, ours * ratio], [y, y], color="0.8")
        mine = axes.plot(ours, y, "o", color="C0")
        theirs = axes.plot(ours * ratio, y, "s", color="C1")
        axes.text(1.15 * ours * ratio, y, f"{ratio:.0f}×, {kind}", va="center")
    axes.set_yticks(range(len(climbs)), [f"{x.rung.env}: {x.rung.score:,}" for x in climbs])
    axes.set(xscale="log", xlim=(3, 40_000), ylim=(len(climbs) - 0.5, -0.5))
    axes.set_xticks([10, 60, 600, 3600], ["10 s", "1 min", "10 min", "1 hour"])
    axes.set_xlabel("Time to the score, on one CPU core")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        [*mine, *theirs], ["valuerl", "The fastest peer"], ncols=2, loc="outside upper center"
    )
    figure.savefig(file, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rungs", nargs="*", help=f"of {', '.join(RUNGS)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    parser.add_argument("--stage", choices=STAGES, help="this one alone, and no table")
    parser.add_argument("--out", type=Path, default="ladder", help="keeps each measurement")
    parser.add_argument("--brief", action="store_true", help="only time the peer")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    how = arguments.out, arguments.peers, arguments.brief
    climbs = [Climb(x, RUNGS[x], *how) for x in arguments.rungs or RUNGS]
    if arguments.stage:
        for climb in climbs:
            print(climb.name, getattr(climb, arguments.stage)(), flush=True)
        sys.exit()

    ours = "| Task | Score | Reached | Steps | Last of best | valuerl "
    print(f"{ours}| The peer | Sooner | Its score then | PPO's |\n{'|---' * 10}|")
    for climb in climbs:
        print(climb.row(), flush=True)
    if ratios := [ratio for climb in climbs if (ratio := climb.ratio()[0])]:
        print(f"Geometric mean of {len(ratios)} rungs: {statistics.geometric_mean(ratios):.0f}×")
        draw(climbs, arguments.out / "ladder.png")
