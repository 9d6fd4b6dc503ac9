"""One of d3rlpy's methods, with its defaults, on a log that `valuerl record` wrote.

It runs in d3rlpy's own environment. Its clock is the process's CPU time, less its evaluations.
"""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import pandas as pd
import torch

EVALUATIONS = 12
CURVE_SEEDS, FRESH_SEEDS = range(1, 41, 2), range(1001, 1201, 2)


def dataset(file):
    table = pd.read_csv(file)
    action = table.filter(like="action").fillna(0).to_numpy(np.float32)
    terminals = table.terminated.fillna(0).to_numpy()
    return d3rlpy.dataset.MDPDataset(
        table.filter(like="observation").to_numpy(np.float32),
        action.astype(int) if "action" in table else action,
        table.reward.fillna(0).to_numpy(np.float32),
        terminals,
        timeouts=(table.episode.diff(-1) != 0) & (terminals == 0),
    )


def score(agent, env, seeds):
    envs = [gym.make(env) for _ in seeds]
    going = {one: one.reset(seed=seed)[0] for one, seed in zip(envs, seeds, strict=True)}
    total = 0.0
    while going:
        actions = agent.predict(np.float32(list(going.values())))
        for one, action in zip(list(going), actions, strict=True):
            going[one], reward, terminated, truncated, _ = one.step(action)
            total += float(reward)
            if terminated or truncated:
                del going[one]
    return total / len(envs)


def main(job):
    torch.set_num_threads(1)
    d3rlpy.seed(job["seed"])
    data, agent = dataset(job["log"]), getattr(d3rlpy.algos, f"{job['method']}Config")().create()
    agent.build_with_dataset(data)
    curve, scoring, updates, best = [], 0.0, 0, f"{job['log']}.{job['method']}.pt"
    start = time.process_time()
    # Evaluations come more often at first, so that an early success is timed closely.
    for share in np.linspace(0, 1, EVALUATIONS + 1)[1:] ** 1.5:
        while time.process_time() - scoring < start + share * job["cap"]:
            agent.update(data.sample_transition_batch(agent.batch_size))
            updates += 1
        paused = time.process_time()
        curve.append((paused - scoring, updates, score(agent, job["env"], CURVE_SEEDS)))
        if curve[-1][2] == max(point[2] for point in curve):
            agent.save_model(best)
        scoring += time.process_time() - paused
    agent.load_model(best)
    return {"curve": curve, "best": score(agent, job["env"], FRESH_SEEDS)}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
