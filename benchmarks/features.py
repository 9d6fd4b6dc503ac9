"""The time and memory of each feature, through the command and through Python."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from breakdown import lone_trainee, one_round
from compare import PAPER_A
from harness import CORES, our_speed, peer, pinned, timing, valuerl

LANDER = "LunarLander-v3"
EXAMPLES = Path(__file__).parents[1] / "examples"


def best_of(call, number=1, repeat=5):
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def algorithms(_):
    """Paper A's workload, with one thing changed."""
    base = {"preset": "soft-q-paper", "steps": 40_000, "algo": "dqn"}
    names = "dqn ddqn softq discrete-sac mutual-ddqn munchausen qr-dqn rainbow iqn"
    cases = [(LANDER, {"algo": name}) for name in names.split()]
    cases += [
        *(("LunarLanderContinuous-v3", {"algo": name}) for name in ("sac", "td3", "tqc")),
        (LANDER, {"prioritized": True, "replay_size": 5_000}),
        (LANDER, {"prioritized": True, "steps": 10**6, "stop_score": -1e9, "eval_every": 40_000}),
        ("knapsack:Knapsack-v0", {}),
        ("Taxi-v4", {}),
        (LANDER, {"env_workers": 1}),
    ]
    os.environ["PYTHONPATH"] = str(EXAMPLES)
    for env, change in cases:
        log = {"log_every": 4_000}
        print(f"{env} {change}: {our_speed(env, base | log | change):,.0f} steps/s", flush=True)


def start(_):
    helping = min(pinned([sys.executable, "-m", "valuerl", "--help"])[1] for _ in range(5))
    # The first round, and so its updates, must have ended before the first evaluation.
    code = (
        f"import os, valuerl; valuerl.train('{LANDER}', warmup_steps=0, eval_every=256, "
        "eval_max_steps=1, callback=lambda _: os._exit(0))"
    )
    cache = {"XDG_CACHE_HOME": str(Path("empty-cache").absolute())}
    cold, *warm = (pinned([sys.executable, "-c", code], env=cache)[1] for _ in range(4))
    print(f"--help {helping:.2f} s. First update: cold {cold:.2f} s, warm {min(warm):.2f} s")


def default_run(arguments):
    os.sched_setaffinity(0, CORES[:1])
    import valuerl as library

    result, seconds = valuerl("train", LANDER, "--steps-cap=0", "--out", "run")
    rows = timing("run")
    # An evaluation lies between two rows of one step, and the final one after the last row.
    spans = [b[1] - a[1] for a, b in pairwise(rows) if a[0] == b[0]]
    evaluating = sum(spans) + result["wall_seconds"] - rows[-1][1]
    print(f"Default run {seconds:.1f} s, of which evaluation {evaluating / seconds:.0%}")
    for words in ("evaluate run", "resume run --steps 181000", "report run", "watch run"):
        print(f"valuerl {words}: {valuerl(*words.split())[1]:.1f} s")
    policy, observations = library.load("run"), np.zeros((10_000, 8), np.float32)
    print(f"load: {best_of(lambda: library.load('run')) * 1e3:.1f} ms")
    print(f"act on 10,000: {best_of(lambda: policy.act(observations)) * 1e3:.1f} ms")
    theirs = peer(arguments.peers, {"measure": "predict", "hidden": [128, 128]})[0]
    plain = library.train(LANDER, "dqn", steps=2_000, eval_every=0, progress=False).policy
    for name, each in (("the same network", plain), ("auto's network", policy)):
        ours = best_of(lambda each=each: each.act(observations[0]), 2_000)
        print(f"act, {name}: {ours * 1e6:.1f} µs, {theirs / ours:.1f}× Stable-Baselines3's predict")


def compiled(_):
    """The whole driver beside its updates alone, in a loop and as single calls."""
    os.sched_setaffinity(0, CORES[:1])
    import jax

    from valuerl.agents.learning import Now
    from valuerl.training.axis import RunAxis

    paper = PAPER_A | {"simulator": "gymnax", "num_envs": 32, "round_steps": 1024}
    for env, settings in (("CartPole-v1", paper), ("Breakout-MinAtar", {"algo": "ddqn"})):
        t = lone_trainee(env, settings | {"warmup_steps": 0}, ExitStack())  # It opens nothing.
        one_round(t)
        state, size = t.trainer.state.agent, t.algorithm.settings.batch_size
        drawn = t.trainer.state.replay.sampler.draw(np.arange(size, dtype=np.uint32), 1.0)
        batch = jax.jit(t.trainer.learner.batch)(state, t.trainer.state.replay, *drawn)
        now = Now(0, 1e-4, False, 0.0, 0.0, np.zeros(0, "f4"), None)

        def update(state, batch, algorithm=t.algorithm, now=now):
            return algorithm.update(state, batch, now)[0]

        def loop(state, batches, update=update):
            return jax.lax.scan(lambda s, b: (update(s, b), None), state, batches)[0]

        many = jax.tree.map(lambda x: jax.numpy.stack([x] * 64), batch)
        scan, single = (RunAxis().compile(f) for f in (loop, update))

        def driver(t=t):
            before = t.clock.updates
            return best_of(lambda: one_round(t), repeat=1) / (t.clock.updates - before)

        def seconds(function, *inputs):
            return best_of(lambda: jax.block_until_ready(function(*inputs)), repeat=2)

        # In turns, so that a drift in the machine's speed hits all three alike.
        turns = [
            (driver(), seconds(scan, state, many) / 64, seconds(single, state, batch))
            for _ in range(50)
        ]
        whole, bare, alone = np.median(turns, 0)
        print(
            f"{env}: {whole * 1e6:.0f} µs an update in the driver, {bare * 1e6:.0f} in a bare scan "
            f"({whole / bare:.2f}×), {alone * 1e6:.0f} as single calls"
        )


def workers(_):
    Path("s.toml").write_text(f'envs = ["{LANDER}"]\nseeds = 10\n')
    valuerl("study", "s.toml", "--steps", 2000, "--seeds", 1, "--out", "warm/s")
    (one, slow), (two, fast) = (
        valuerl("study", "s.toml", "--workers", n, "--out", f"{n}/s", cores=2) for n in (1, 2)
    )
    same = one["summary"] == two["summary"]
    print(
        f"10 runs: {slow:.0f} s, with two workers {fast:.0f} s ({slow / fast:.2f}×). Same: {same}"
    )


def long_run(_):
    """Ten times the default length, with the default run's replay."""
    words = "train CartPole-v1 --steps 1.8e6 --replay-size 18000 --checkpoint-seconds 10 --out long"
    process = psutil.Popen(
        [sys.executable, "-m", "valuerl", *words.split()], stderr=subprocess.DEVNULL
    )
    process.cpu_affinity(CORES[:1])
    memory = []
    while process.poll() is None:
        memory.append(process.memory_info().rss / 1e6)
        time.sleep(1)
    seconds = np.diff([second for _, second in sorted(dict(timing("long")).items())])
    print("MB in each fifth:", [round(np.median(part)) for part in np.array_split(memory, 5)])
    print("µs a step:", [round(np.median(part) / 0.018) for part in np.array_split(seconds, 5)])


def atari_replay(_):
    """A full replay of a million steps: one round's rows, added again and again."""
    import jax

    from valuerl.storage.checkpoint import Checkpoints

    with ExitStack() as stack:
        t = lone_trainee("ALE/Seaquest-v5", {"algo": "ddqn", "steps": 5_000_000}, stack)
        one_round(t)
        add, rows = jax.jit(t.ring.add, donate_argnums=0), t.ring.blank_rows(250, t.ring.num_envs)
        for _ in range(t.ring.length // 250 + 1):
            t.trainer.state = t.trainer.state._replace(replay=add(t.trainer.state.replay, rows))
        checkpoints = Checkpoints(Path("checkpoint"))
        filled = psutil.Process().memory_info().rss
        first = best_of(lambda: checkpoints.save(*t.saved(), t.replay), 1, 1)
        one_round(t)
        later = best_of(lambda: checkpoints.save(*t.saved(), t.replay), 1, 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Replay {t.ring.nbytes / 1e9:.2f} GB. Saving it all {first:.0f} s, then {later:.2f} s")
    print(f"The process peaks at {peak / 1e9:.2f} GB, from {filled / 1e9:.2f} GB before saving")


PARTS = {
    f.__name__: f
    for f in (algorithms, start, default_run, compiled, workers, long_run, atari_replay)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    arguments = parser.parse_args()
    if len(arguments.parts) == 1:
        from valuerl.runtime import start_jax

        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            start_jax()
            PARTS[arguments.parts[0]](arguments)
    else:  # A process for each, so that none inherits another's cores or memory.
        for part in arguments.parts or PARTS:
            subprocess.run([sys.executable, __file__, part, "--peers", arguments.peers], check=True)
