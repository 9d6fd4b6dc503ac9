"""A group's updates alone, on fixed steps of random play. It takes a job as JSON, and prints for
each precision their speed, and how far its Q-values end from those of the first.
"""

import json
import sys
import time
from contextlib import ExitStack

import jax
import numpy as np

from valuerl.runs.plan import plan_new
from valuerl.runtime import start_jax
from valuerl.training import axis
from valuerl.training.trainee import Trainee, collect, learn
from valuerl.training.trainer import Trainer

STATES = 64


def filled(plans, steps, stack):
    """A trainer whose replays hold the warm-up."""
    sizes = [plan.record.spaces.actions.size for plan in plans]
    widest = plans[np.argmax(sizes)]
    trainer = Trainer(widest.learner, widest.source, len(plans), stack, min(sizes) < max(sizes))
    trainees = [Trainee(trainer, n, x.algorithm, x.source, stack) for n, x in enumerate(plans)]
    while trainees[0].clock.steps < steps:
        collect(trainees)
        for one in trainees:
            one.count()
        learn(trainees)
    trainer.settle()
    return widest, trainer, trainees[0].horizon


def learned(learner, trainer, horizon, rounds, seed):
    """From the first weights. Returns them, the mean loss, and the seconds for one update."""
    s, agent, rng = learner.algorithm.settings, trainer.state.agent, np.random.default_rng(seed)
    call = trainer.axis.compile(learner.store_and_learn, donate=(1,))
    count = int(s.round_steps / s.steps_per_update)
    plans = (
        learner.plan(s, range(n * count, (n + 1) * count), 0, 0, horizon, rng)
        for n in range(rounds)
    )
    losses, times = [], []
    for updates in [jax.device_put(trainer.axis.stack({0: x})) for x in plans]:
        started = time.perf_counter()
        agent, replay, sums = call(agent, trainer.state.replay, None, updates)
        trainer.state = trainer.state._replace(replay=replay)
        losses.append(np.asarray(sums)[..., 0].mean() / count)
        times.append((time.perf_counter() - started) / count)
    return agent.model, np.mean(losses), np.median(times[1:])


def q_values(trainer, model):
    """In float32, and NaN for the padding."""

    def of_run(model, replay):
        slots, _ = replay.sampler.draw(np.arange(STATES, dtype=np.uint32) * 7919, 0.0)
        return model.q_values(model.inputs(trainer.learner.ring.state(replay.rows, slots)[0]))

    q = np.asarray(trainer.axis.compile(of_run)(model, trainer.state.replay))
    return np.where(q > -1e19, q, np.nan)


def measure(runs, settings, steps, rounds, cases, options):
    """Each case is a precision, and a seed for the batches."""
    axis.COMPILER_OPTIONS.update(options)
    start_jax(wide=True)
    settings |= {"warmup_steps": 2 * steps, "replay_size": 2 * steps}
    rows, first = [], None
    with ExitStack() as stack:
        plans = [plan_new(env, settings | {"seed": seed}, may_step=False) for env, seed in runs]
        widest, trainer, horizon = filled(plans, steps, stack)
        for precision, seed in cases:
            plan = plan_new(widest.record.env, settings | {"precision": precision}, may_step=False)
            model, loss, seconds = learned(plan.learner, trainer, horizon, rounds, seed)
            q = q_values(trainer, model)
            first = q if first is None else first
            gap = np.sqrt(np.nanmean((q - first) ** 2) / np.nanmean(first**2))
            same = np.mean(np.nanargmax(q, -1) == np.nanargmax(first, -1))
            rows.append([float(x) for x in (seconds, loss, gap, same)])
    return rows


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
