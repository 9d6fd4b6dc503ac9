"""Where a step's time goes in compare.py's one-core workloads."""

import sys
import time
import timeit
from collections import Counter
from contextlib import ExitStack

import jax
import numpy as np
from compare import WORKLOADS
from harness import CORES, SPEED_RUN, pinned

from valuerl.runs.plan import plan_new
from valuerl.runtime import start_jax
from valuerl.training.trainee import Trainee, collect, learn
from valuerl.training.trainer import Trainer


def lone_trainee(env, settings, stack):
    plan = plan_new(env, settings)
    trainer = Trainer(plan.learner, plan.source, 1, stack)
    return Trainee(trainer, 0, plan.algorithm, plan.source, stack)


def one_round(trainee):
    collect([trainee])
    trainee.count()
    learn([trainee])


def breakdown(workload):
    """Microseconds a step, after the first quarter of the run."""
    budget, seconds = workload.settings["steps"], Counter()

    def timed(part, call):
        def counted(*inputs):
            started = time.perf_counter()
            result = jax.block_until_ready(call(*inputs))
            seconds[part] += time.perf_counter() - started
            return result

        return counted

    with ExitStack() as stack:
        t = lone_trainee(workload.env, SPEED_RUN | workload.settings | dict(workload.ours), stack)
        while t.clock.steps < budget / 4:
            one_round(t)
        first, pool, started = t.clock.steps, t.trainer.collector._pools[0], time.perf_counter()
        pool.step = timed("simulating", pool.step)
        t.trainer._learn = timed("learning", t.trainer._learn)
        while t.clock.steps < budget:
            one_round(t)
        rest = time.perf_counter() - started - seconds.total()
    parts = seconds["simulating"], seconds["learning"], rest
    return [part / (t.clock.steps - first) * 1e6 for part in parts]


def product_microseconds():
    """A batch of 256 through a layer of 128×128, at this core's best."""
    batch, weight = np.ones((256, 128), np.float32), np.ones((128, 128), np.float32)
    return min(timeit.repeat(lambda: batch @ weight, number=1000)) * 1e3


if __name__ == "__main__":
    if len(CORES) > 1:  # NumPy has started its threads by now, so only a new process will do.
        print(pinned([sys.executable, __file__])[0], end="")
        sys.exit()
    start_jax()
    print("| Workload, in µs a step | Simulating | Learning | Acting and the rest |")
    print("|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        if workload.cores == 1:
            cells = " | ".join(f"{part:,.0f}" for part in breakdown(workload))
            print(f"| {name} | {cells} |", flush=True)
    print(f"One large product in NumPy: {product_microseconds():.0f} µs")
