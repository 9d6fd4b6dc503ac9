"""`auto` with no settings on tasks whose best policy is known. Prints a row of a table for each."""

import argparse
import statistics
import tempfile

import decisions
import gymnasium as gym
import traps  # noqa: F401

import valuerl

SIGNS = [
    {},
    {"unit": 1e-6},
    {"unit": 1e6},
    {"bonus": 100},
    {"origin": 1.8e9, "spread": 30},
    {"glitch": 1e9},
]
TRAPS = [("Prize", {}), ("Alarm", {}), ("Corridor", {}), *(("Sign", sign) for sign in SIGNS)]
TASKS = [
    *((name, {}) for name in ("Inventory", "Staffing", "Maintenance", "Pricing")),
    *TRAPS,
    *((name, kwargs | {"box": True}) for name, kwargs in TRAPS),
]


def trained(env, **settings):
    with tempfile.TemporaryDirectory() as out:
        return valuerl.load(valuerl.train(env, out=out, progress=False, **settings))


def row(name, kwargs, seeds):
    env, task = f"{name}-v0", gym.make(f"{name}-v0", **kwargs).unwrapped
    budget = {"steps": 8000} if name == "Corridor" else {}  # As a slow simulator would force.
    policies = [trained(env, env_kwargs=kwargs, seed=seed, **budget) for seed in seeds]
    if not isinstance(task, decisions.Decision):
        shares = [task.progress(policy.act) for policy in policies]
        return f"| {name} {kwargs or ''} | {statistics.median(shares):.1%} | {min(shares):.1%} |"
    rule, best = task.worth(task.rule), task.optimum()
    worths = [task.worth(policy.act) for policy in policies]
    cells = [
        f"{x:,.0f} ({(x - rule) / (best - rule):.1%})"
        for x in (statistics.median(worths), min(worths))
    ]
    return f"| {name} | {rule:,.0f} | {best:,.0f} | {' | '.join(cells)} |"


def door_key(seeds):
    env, wrappers = "minigrid:MiniGrid-DoorKey-5x5-v0", ["minigrid.wrappers:ImgObsWrapper"]
    policies = [trained(env, wrappers=wrappers, seed=seed) for seed in seeds]
    scores = [valuerl.evaluate(p, env, wrappers=wrappers).mean_return for p in policies]
    return f"| DoorKey | {statistics.median(scores):.3f} | {min(scores):.3f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="tasks to run; by default all")
    parser.add_argument("--seeds", type=int, nargs=2, default=(400, 405), metavar=("FIRST", "STOP"))
    arguments = parser.parse_args()
    seeds = range(*arguments.seeds)
    for name, kwargs in TASKS:
        if name in (arguments.names or [name]):
            print(row(name, kwargs, seeds), flush=True)
    if "DoorKey" in (arguments.names or ["DoorKey"]):
        print(door_key(seeds))
