"""Learning from logs and stored policies. Times are CPU seconds, so pin this to one core."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import valuerl

sys.path.append(str(Path(__file__).parents[1] / "known_answers"))
import decisions

TASKS = ("Inventory", "Staffing", "Maintenance", "Pricing")
LANDER = "LunarLander-v3"
# The score at which a teacher's training stops, its share of random actions, and its episodes.
MIDDLING = {LANDER: (50, 0.1, 200), "Hopper-v5": (1200, 0.05, 250)}
PEERS = {  # With the CPU seconds that each may train for.
    LANDER: {"DiscreteBC": 12, "DiscreteCQL": 130, "DiscreteBCQ": 130, "DoubleDQN": 100},
    "Hopper-v5": {"BC": 15, "TD3PlusBC": 200, "IQL": 200},
}


def train(env, folder, **settings):
    return valuerl.train(env, out=tempfile.mkdtemp(dir=folder), progress=False, **settings)


def careless(a):
    """500 episodes of the rule with half of its actions random, and the estimate of the policy."""
    for name in a.names or TASKS:
        task, env = getattr(decisions, name), f"{name}-v0"
        floor, best = task.worth(task.rule, careless=0.5), task.optimum()
        print(f"{name}: the careless rule has {floor:,.0f}, and the optimum {best:,.0f}")
        for seed in a.seeds:
            log = valuerl.record(task.rule, env, episodes=500, action_disturb=0.5, seed=seed)
            run = train(None, a.folder, data=log, seed=seed, **a.set)
            worth, found = task.worth(run.policy.act), run.result["estimate"]
            said = found.get("reason")
            if not said:
                low, high = found["interval"]
                said = f"[{low:,.0f}, {high:,.0f}] holds={low <= worth <= high} "
                said += f"tells={low > floor} summary_tells={found['gain']['interval'][0] > 0}"
            print(f"  {seed}: {worth:,.0f} ({(worth - floor) / (best - floor):.1%}) {said}")


def expert(a):
    """500 episodes of the optimal policy, with no random action."""
    for name in a.names or TASKS:
        task, best = getattr(decisions, name), getattr(decisions, name).optimum()
        logs = (valuerl.record(task.expert(), f"{name}-v0", episodes=500, seed=x) for x in a.seeds)
        runs = (train(None, a.folder, data=x, seed=s, **a.set) for x, s in zip(logs, a.seeds))  # noqa: B905
        print(name, *(f"{(task.worth(run.policy.act) - best) / abs(best):+.2%}" for run in runs))


def teacher(env, score, every, folder):
    """The first checkpoint of a run that reaches this score."""
    path = folder / f"{env}-{score}"
    if not path.exists():
        fixed = {"steps": 180_000, "eval_every": every, "keep": "last", "progress": False}
        valuerl.train(env, out=path, callback=lambda x: x.mean_return >= score, **fixed)
    return path


def child(*command, **variables):
    """Its output, CPU seconds and peak memory in GB."""
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, env=env, text=True)
    with process.stdout:
        output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def peers(a):
    """A whole `valuerl train` against each of d3rlpy's methods, on one middling log."""
    for env in a.names or PEERS:
        (score, chance, episodes), log = MIDDLING[env], a.folder / f"{env}.csv"
        if not log.exists():
            policy = teacher(env, score, 4000, a.folder)
            valuerl.record(policy, out=log, episodes=episodes, action_disturb=chance)
        print(f"{env}: the log has {pd.read_csv(log).groupby('episode').reward.sum().mean():,.0f}")
        for seed in a.seeds:
            out, words = tempfile.mkdtemp(dir=a.folder), ("--data", log, "--seed", seed)
            words += tuple(f"--{name}={value}" for name, value in a.set.items())
            command = sys.executable, "-m", "valuerl", "train", *words, "--out", out
            _, seconds, _ = child(*command, JAX_ENABLE_COMPILATION_CACHE="0")
            print(f"  valuerl: {valuerl.evaluate(out, env).mean_return:,.0f} in {seconds:.1f} s")
        for method, cap in PEERS[env].items() if a.peer else ():
            job = {"env": env, "log": str(log), "method": method, "cap": cap, "seed": 0}
            output, *_ = child(a.peer, Path(__file__).with_name("peer.py"), json.dumps(job))
            result = json.loads(output.splitlines()[-1])
            curve = ", ".join(f"{x:,.0f} at {seconds:.0f} s" for seconds, _, x in result["curve"])
            print(
                f"  {method}: its best checkpoint has {result['best']:,.0f}. Evaluations: {curve}"
            )


def steps_until(reached, env, folder, **settings):
    """Of a run with the usual budget and schedules. `reached` judges each checkpoint's policy."""
    out, steps = Path(tempfile.mkdtemp(dir=folder)), []

    def check(evaluation):
        steps.extend([evaluation.step] * bool(reached(valuerl.load(out), evaluation)))
        return bool(steps)

    fixed = {"steps_cap": 0, "keep": "last", "final_episodes": 0, "keep_replay": False}
    valuerl.train(env, out=out, callback=check, progress=False, **fixed | settings)
    return steps[0] if steps else np.inf


def compare(a, reached, env, starts, **settings):
    for name, start in starts.items():
        if name in (a.names or [name]):
            own = (start(seed) | settings | (a.set if name != "fresh" else {}) for seed in a.seeds)
            pairs = zip(a.seeds, own, strict=True)
            steps = [steps_until(reached, env, a.folder, seed=seed, **x) for seed, x in pairs]
            print(f"{name}: a median of {statistics.median(steps):,.0f} steps, from {steps}")


def demonstrations(a):
    """Steps until 10 episodes average 200 on the lander, and 30 others confirm it."""
    good = teacher(LANDER, 260, 12_000, a.folder)

    def reached(policy, evaluation):
        return evaluation.mean_return >= 200 <= valuerl.evaluate(policy, episodes=30).mean_return

    starts = {
        "fresh": lambda _: {},
        "demonstrations": lambda seed: {"data": valuerl.record(good, episodes=20, seed=seed)},
    }
    compare(a, reached, LANDER, starts, eval_every=4000)


def shift(a):
    """Steps until a policy's exact return is 95% of the optimum, once demand is up by 60%."""
    task = decisions.BusierInventory
    wanted = 0.95 * task.optimum()

    def old(seed):
        path = a.folder / f"inventory-{seed}"
        if not path.exists():
            valuerl.train("Inventory-v0", out=path, seed=seed, steps_cap=0, progress=False)
        print(f"  the old policy has {task.worth(valuerl.load(path).act):,.0f}, of {wanted:,.0f}")
        return {"init": path}

    def reached(policy, _):
        return task.worth(policy.act) >= wanted

    starts = {"fresh": lambda _: {}, "init": old}
    compare(a, reached, "BusierInventory-v0", starts, eval_every=2000, eval_episodes=1)


def loading(a):
    """A whole command that reads 8 features, an action and a reward, and makes one update."""
    for rows in map(int, a.names or (1_000, 1_000_000, 10_000_000)):
        rng, size = np.random.default_rng(0), min(rows, 1_000_000)
        table = pd.DataFrame(rng.normal(size=(size, 9)).round(4), columns=[*"abcdefgh", "reward"])
        table = table.assign(action=rng.choice(["buy", "hold", "sell"], size))
        table = table.assign(episode=np.arange(size) // 100)
        header, body = table.to_csv(index=False).split("\n", 1)
        texts = {"csv": {}, "semicolons.csv": str.maketrans(",.", ";,")}
        for kind, change in (texts | {"parquet": None}).items():
            file = a.folder / f"large.{kind}"
            if change is None:
                pd.concat([table] * (rows // size)).to_parquet(file, index=False)
            else:
                file.write_text(
                    f"{header}\n".translate(change) + body.translate(change) * (rows // size)
                )
            words = (
                "--data",
                file,
                "--steps",
                1,
                "--holdout",
                0,
                "--out",
                tempfile.mkdtemp(dir=a.folder),
            )
            _, seconds, memory = child(sys.executable, "-m", "valuerl", "train", *words)
            print(f"{rows:,} rows of {kind}: {seconds:.1f} s, {memory:.2f} GB")
            file.unlink()


if __name__ == "__main__":
    parts = {x.__name__: x for x in (careless, expert, peers, demonstrations, shift, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="tasks, starts or numbers of rows; by default all")
    parser.add_argument("--seeds", type=int, nargs=2, default=(500, 505), metavar=("FIRST", "STOP"))
    parser.add_argument("--set", type=json.loads, default={}, help="settings to try, as JSON")
    parser.add_argument("--peer", help="a Python that has d3rlpy")
    parser.add_argument("--folder", type=Path, help="keeps the logs and teachers for the next call")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.seeds, arguments.folder = (
            range(*arguments.seeds),
            arguments.folder or Path(scratch),
        )
        arguments.folder.mkdir(exist_ok=True)
        parts[arguments.part](arguments)
