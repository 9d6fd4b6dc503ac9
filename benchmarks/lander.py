"""`valuerl train LunarLander-v3` over seeds, beside the RL Zoo's tuned DQN. One core each."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import peer, valuerl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs=2, default=(200, 220), metavar=("FIRST", "STOP"))
parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
parser.add_argument("--no-zoo", action="store_true", help="leave the peer out")
arguments = parser.parse_args()

scores, biases, times = [], [], []
with tempfile.TemporaryDirectory() as scratch:
    for seed in range(*arguments.seeds):
        run = Path(scratch, str(seed))
        # The cache starts empty, so the first run compiles everything.
        cache = {"XDG_CACHE_HOME": scratch}
        _, seconds = valuerl(
            "train", "LunarLander-v3", "--steps-cap=0", "--seed", seed, "--out", run, env=cache
        )
        result, _ = valuerl("evaluate", run, "--episodes", 100, "--seed", seed)
        scores.append(result["mean_return"])
        biases.append(result["q_bias"])
        times.append(seconds)
        line = f"seed {seed}: {scores[-1]:.0f} in {seconds:.1f} s, Q bias {biases[-1]:+.1f}"
        print(line, flush=True)

solved, typical = sum(score >= 200 for score in scores), statistics.median(times)
print(f"{solved} of {len(scores)} reach 200, with a median of {statistics.median(scores):.0f}")
print(f"Median time {typical:.1f} s, median Q bias {statistics.median(biases):+.1f}")
if arguments.no_zoo:
    sys.exit()
zoo, seconds = peer(arguments.peers, {"measure": "zoo_dqn", "seed": 0})
seconds -= zoo["scoring_seconds"]
print(f"The Zoo's DQN: {zoo['score']:.0f} in {seconds:.0f} s")
print(f"Median {typical:.1f} s: {seconds / typical:.1f}× sooner. First: {seconds / times[0]:.1f}×")
