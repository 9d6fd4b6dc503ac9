"""Steps a second of valuerl, Stable-Baselines3 and SBX, in turn, on equal work."""

import argparse
import sys
from typing import NamedTuple

from harness import CORES, our_speed, peer

PEERS = {"stable_baselines3": "Stable-Baselines3", "sbx": "SBX"}
PAPER_A = {
    "algo": "dqn",
    "hidden": [128, 128],
    "batch_size": 256,
    "steps_per_update": 16,
    "tau": 0.005,
    "replay_size": 1_000_000,
    "steps": 48_000,
}
EVERY_STEP = PAPER_A | {"steps_per_update": 1, "steps": 5_000}
BOX = EVERY_STEP | {"steps": 2_500}
ATARI = {
    "algo": "dqn",
    "batch_size": 32,
    "steps_per_update": 4,
    "target_period": 8_000,
    "replay_size": 10_000,
    "steps": 1_600,
}


class Workload(NamedTuple):
    env: str
    settings: dict
    n_envs: tuple  # Each peer is tried with each, and its best counts.
    ours: tuple = ()  # valuerl's own way to batch the same work.
    cores: int = 1
    peers: tuple = tuple(PEERS)


AS_IN_PRESET = (("num_envs", 32), ("round_steps", 1024))
GAME = "ALE/Seaquest-v5"
WORKLOADS = {
    "paper-a": Workload("LunarLander-v3", PAPER_A, (4, 16, 64, 256), AS_IN_PRESET),
    "envpool": Workload(
        "LunarLander-v3", PAPER_A | {"simulator": "envpool"}, (64, 256), AS_IN_PRESET
    ),
    "every-step": Workload("LunarLander-v3", EVERY_STEP, (16, 64)),
    "sac": Workload("Pendulum-v1", BOX | {"algo": "sac"}, (16, 64)),
    "td3": Workload("Pendulum-v1", BOX | {"algo": "td3"}, (16, 64)),
    "tqc": Workload("Pendulum-v1", BOX | {"algo": "tqc"}, (16, 64), peers=("sbx",)),
    "atari": Workload(GAME, ATARI, (4, 16), peers=("stable_baselines3",)),
    "atari-2-cores": Workload(GAME, ATARI, (8,), cores=2, peers=("stable_baselines3",)),
}


def compare(name, python):
    w = WORKLOADS[name]
    ours = our_speed(w.env, w.settings | dict(w.ours), w.cores)
    best = {}
    for library in w.peers:
        job = {"measure": "speed", "library": library, "env": w.env, "settings": w.settings}
        best[library] = max((peer(python, job | {"n_envs": n}, w.cores)[0], n) for n in w.n_envs)
    cells = ["{:,.0f} ({})".format(*best[library]) if library in best else "" for library in PEERS]
    ratio = ours / max(best.values())[0]
    print(f"| {name} | {ours:,.0f} | {' | '.join(cells)} | {ratio:.2f}× |", flush=True)


def mutual_cost():
    ddqn, mutual = (our_speed(GAME, ATARI | {"algo": algo}) for algo in ("ddqn", "mutual-ddqn"))
    print(
        f"Atari: ddqn {ddqn:.0f} steps/s, mutual-ddqn {mutual:.0f}: {ddqn / mutual:.2f}× the cost"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}, mutual")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    arguments = parser.parse_args()
    print("| Workload | valuerl | Stable-Baselines3 (n_envs) | SBX (n_envs) | Ratio |")
    print("|---|---|---|---|---|")
    for name in arguments.workloads or [*WORKLOADS, "mutual"]:
        if name == "mutual":
            mutual_cost()
        elif WORKLOADS[name].cores <= len(CORES):
            compare(name, arguments.peers)
