"""Steps a second on a GPU, beside PyTorch on the same GPU and all cores."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from compare import AS_IN_PRESET, ATARI, GAME, PAPER_A
from harness import CORES, SPEED_RUN, our_speed, peer, speed_of, valuerl

SEEDS = 16


def show(what, speed):
    print(f"{what}: {speed:,.0f} steps a second", flush=True)


def loop_speed(python, env, seeds, n_envs, settings):
    job = {"env": env, "seeds": seeds, "n_envs": n_envs, "settings": settings}
    return peer(python, job, len(CORES), "torch_loop.py")[0]


def atari(python):
    settings = ATARI | {"steps": 8_000, "replay_size": 100_000}
    show("Atari DQN", our_speed(GAME, settings | {"steps": 24_000}, len(CORES)))
    show("Atari DQN, the loop", loop_speed(python, GAME, 1, 32, settings))


def mutual(_):
    settings = ATARI | {"algo": "mutual-ddqn", "steps": 16_000, "replay_size": 100_000}
    show("Atari Mutual DDQN", our_speed(GAME, settings, len(CORES)))


def seeds(python):
    settings = PAPER_A | {"steps": 32_000}
    study = SPEED_RUN | settings | dict(AS_IN_PRESET)
    study |= {"envs": ["CartPole-v1"], "simulator": "gymnax", "seeds": SEEDS, "steps": 200_000}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "seeds.toml")
        file.write_text("".join(f"{name} = {json.dumps(x)}\n" for name, x in study.items()))
        valuerl("study", file, cores=len(CORES), cwd=scratch)
        ours = sum(map(speed_of, Path(scratch, "studies/seeds/runs").iterdir()))
    show(f"{SEEDS} seeds of CartPole, summed", ours)
    show("The same, the loop", loop_speed(python, "CartPole-v1", SEEDS, 32, settings))


def small(_):
    """What `device = "auto"` rests on."""
    for hidden in ([128, 128], [256, 256]):
        settings = PAPER_A | {"hidden": hidden, "steps_per_update": 4, "steps": 12_000}
        for device in ("cpu", "gpu"):
            speed = our_speed("LunarLander-v3", settings | {"device": device}, 2)
            show(f"LunarLander with {hidden} on the {device}", speed)


PARTS = {part.__name__: part for part in (atari, mutual, seeds, small)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.peers)
