"""Memory, and actions with many parts: the time to a score beside PPO's, and the cost of each.

Times are CPU seconds of the whole process, and our score is on fresh episodes. The peer's time
leaves out its evaluations, and ends at the first one that has the score.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import our_speed, peer, valuerl

TASKS = Path(__file__).with_name("known_answers")
sys.path.append(str(TASKS))
os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(TASKS)])

# The environment, its score, our memories, and the most steps that the peer gets.
CLIMBS = {
    "cue": ("hidden:Cue-v0", 0.95, ["gru"], 0),
    "cartpole": ("hidden:CartPoleNoVel-v1", 500, [4, "gru"], 100_000),
    "pendulum": ("hidden:PendulumNoVel-v1", -218, [4, "gru"], 100_000),
    "repeat": ("popgym:popgym-RepeatPreviousEasy-v0", 0.9, [4, "gru"], 0),
    "tanks": ("parts:Tanks-v0", None, [0], 400_000),
    "switches": ("parts:Switches-v0", None, [0], 400_000),
    "market": ("parts:Market-v0", None, [0], 0),
}
COSTS = [
    *(("CartPole-v1", memory) for memory in (0, 4, "gru")),
    *(("Pendulum-v1", memory) for memory in (0, 4, "gru")),
    *((f"parts:{name}-v0", 0) for name in ("Lock", "Tanks", "Switches", "Market")),
]


def nine_tenths(env):
    """Of the way from random actions to the optimum."""
    task = gym.make(env).unwrapped
    task.action_space.seed(0)
    chance = task.worth(lambda _: task.action_space.sample(), 1000)
    return round(chance + 0.9 * (task.worth(task.best, 1000) - chance), 1)


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def climb(env, score, memory, seed):
    with tempfile.TemporaryDirectory() as run:
        started, words = cpu_seconds(), ("--seed", seed, "--memory", memory, "--out", run)
        result, _ = valuerl("train", env, f"--stop-score={score}", *words)
        seconds, scored = (
            cpu_seconds() - started,
            valuerl("evaluate", run, "--env", env, "--episodes", 200)[0],
        )
    return seconds, result["steps"], scored["mean_return"]


def climbs(name, seeds, python, sides):
    env, score, memories, peer_steps = CLIMBS[name]
    score = nine_tenths(env) if score is None else score
    for memory in memories * ("ours" in sides):
        report(name, score, f"memory {memory}", [climb(env, score, memory, x) for x in seeds])
    if peer_steps and "peer" in sides:
        job = {"measure": "ppo_climb", "env": env, "score": score, "steps": peer_steps}
        report(name, score, "PPO", [peer(python, job | {"seed": x})[0] for x in seeds])


def report(name, score, who, runs):
    each = ", ".join(f"{x:,.4g} after {steps:,} steps, {t:.1f} s" for t, steps, x in runs)
    print(f"{name} to {score}, {who}: {statistics.median(x[0] for x in runs):.1f} s ({each})")


def costs(env, memory):
    """Steps a second in training, and microseconds for one action from Python and from ONNX."""
    import onnxruntime

    import valuerl as library

    speed = our_speed(env, {"memory": memory, "steps": 64_000 if memory != "gru" else 16_000})
    with tempfile.TemporaryDirectory() as out:
        brief = {"steps": 1, "eval_every": 0, "progress": False}
        policy = library.train(env, memory=memory, out=Path(out, "run"), **brief).policy
        session = onnxruntime.InferenceSession(library.export(policy, Path(out, "policy.onnx")))
    observation, episode = gym.make(env).reset(seed=0)[0], policy.start()
    feed = {x.name: np.zeros((1, *x.shape[1:]), np.float32) for x in session.get_inputs()}
    act = episode.act if memory else policy.act
    calls = (lambda: act(observation)), (lambda: session.run(None, feed))
    times = [1e6 * min(timeit.repeat(call, number=200)) / 200 for call in calls]
    print(f"| {env} | {memory or ''} | {speed:,.0f} | {times[0]:.0f} µs | {times[1]:.0f} µs |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CLIMBS, "costs"])
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    parser.add_argument("--seeds", type=int, nargs="+", default=[700, 701, 702])
    parser.add_argument("--sides", nargs="+", default=["ours", "peer"])
    arguments = parser.parse_args()
    for name in arguments.names:
        if name == "costs":
            for case in COSTS:
                costs(*case)
        else:
            climbs(name, arguments.seeds, arguments.peers, arguments.sides)
