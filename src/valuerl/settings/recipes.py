"""Default settings. They depend on the spaces and the algorithm, never on an environment's name."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["vector", "tabular", "image", "grid", "box"]
Recipe = dict[str, Any]


@dataclass(frozen=True)
class OfBudget:
    """A count of steps, as a share of the run's budget."""

    share: float
    least: int = 1


SHARED: Recipe = {
    "eval_every": OfBudget(0.1),
    "eval_episodes": 10,
    "final_episodes": 20,
    "log_every": OfBudget(0.01),
    "decay_steps": OfBudget(1.0),
    "num_envs": 16,
    "warmup_steps": 1_000,
    "behavior": "epsilon-greedy",
    "epsilon_final": 0.05,
    "exploration_steps": OfBudget(0.2),
}

_VECTOR: Recipe = {
    "steps": 300_000,
    "num_envs": 8,
    "replay_size": OfBudget(0.2, least=50_000),
    "learning_rate": 1e-3,
    "learning_rate_decay": 0.05,
    "batch_size": 128,
    "steps_per_update": 4,
    "tau": 0.02,
}

# What a named algorithm starts from.
TEXTBOOK: dict[Kind, Recipe] = {
    "vector": _VECTOR,
    "tabular": _VECTOR
    | {
        "steps": 100_000,
        "hidden": (64,),
        "learning_rate": 3e-3,
        "batch_size": 64,
        "steps_per_update": 2,
        "exploration_steps": OfBudget(0.5),
    },
    "image": {
        "steps": 1_000_000,
        "num_envs": 8,
        "round_steps": 64,
        "eval_episodes": 5,
        "final_episodes": 10,
        "checkpoint_seconds": 300,
        "hidden": (512,),
        "learning_rate": 1e-4,
        "adam_epsilon": 1.5e-4,
        "batch_size": 32,
        "warmup_steps": 2_000,
        "steps_per_update": 4,
        "target_period": 2_000,
        "epsilon_final": 0.01,
        "exploration_steps": OfBudget(0.1),
    },
    "grid": {
        "steps": 500_000,
        "hidden": (128,),
        "learning_rate": 5e-4,
        "batch_size": 32,
        "replay_size": 100_000,
        "warmup_steps": 5_000,
        "steps_per_update": 4,
        "target_period": 1_000,
    },
    "box": _VECTOR
    | {"steps": 250_000, "num_envs": 4, "learning_rate": 2e-3, "steps_per_update": 3},
}

# n-step returns carry a late reward back quickly. They are only right for a recent policy, so: a
# small replay, the few environments and the low ε.
_AUTO_VECTOR: Recipe = {
    "num_envs": 4,
    "round_steps": 256,
    "normalize": True,
    "layer_norm": True,
    "loss": "huber",
    "gamma": 0.995,
    "learning_rate": 2e-3,
    "learning_rate_decay": 0.02,
    "steps_per_update": 4,
    "tau": 0.02,
}

_AUTO_IMAGE: Recipe = {
    "base": "ddqn",
    "normalize": True,
    "dueling": True,
    "n_step": 5,
    "loss": "huber",
    "learning_rate": 2.5e-4,
    "learning_rate_decay": 0.1,
}

# What `auto` adds. `base` is the algorithm that it builds on.
AUTO: dict[Kind, Recipe] = {
    "vector": _AUTO_VECTOR
    | {
        "base": "ddqn",
        "steps": 180_000,
        "n_step": 6,
        "munchausen": 0.9,
        "batch_size": 32,
        "replay_size": OfBudget(0.1, least=15_000),
        "epsilon_final": 0.01,
        "exploration_steps": OfBudget(0.08),
    },
    "tabular": {"base": "ddqn", "dueling": True},
    "image": _AUTO_IMAGE,
    "grid": _AUTO_IMAGE,
    "box": _AUTO_VECTOR
    | {
        "base": "sac",
        "steps": 130_000,
        "warmup_steps": 5_000,
        "n_step": 8,
        "gamma": 0.99,
        "batch_size": 64,
        "replay_size": OfBudget(0.2, least=30_000),
    },
}

ALGORITHMS: dict[str, Recipe] = {
    "dqn": {},
    "ddqn": {},
    "softq": {"behavior": "boltzmann"},
    "mutual-ddqn": {"members": 2},
    "discrete-sac": {},
    "sac": {"alpha": "auto", "critics": 2},
    "rainbow": {
        "base": "ddqn",
        "dueling": True,
        "n_step": 3,
        "prioritized": True,
        "noisy": True,
        "distribution": "categorical",
        "epsilon_final": 0.0,
        "exploration_steps": 0,
    },
    "qr-dqn": {"base": "dqn", "distribution": "quantile", "atoms": 32},
    "munchausen": {"base": "softq", "munchausen": 0.9, "alpha": 0.03},
}

# A categorical head's support, unless rewards are clipped or the user gives its bounds.
ANY_REWARD_SCALE: Recipe = {"value_min": -5_000, "value_max": 5_000, "value_spacing": "log"}

PRESETS: dict[str, Recipe] = {
    "soft-q-paper": {
        "algo": "softq",
        "steps": 3_000_000,
        "num_envs": 32,
        "round_steps": 1024,
        "steps_per_update": 16,
        "learning_rate": 3e-4,
        "learning_rate_decay": 1.0,
        "adam_epsilon": 1e-8,
        "alpha": 0.2,
        "gamma": 0.99,
        "tau": 0.005,
        "hidden": (128, 128),
        "loss": "half-squared",
        "batch_size": 256,
        "replay_size": 1_000_000,
        "warmup_steps": 10_000,
        "epsilon_final": 0.1,
        "exploration_steps": OfBudget(0.1),
        "eval_every": 20_000,
        "eval_episodes": 5,
        "final_episodes": 50,
    },
    "mutual-paper": {
        "algo": "mutual-ddqn",
        "steps": 5_000_000,
        "clip_rewards": True,
        "sticky_actions": 0.0,
        "hidden": (512,),
        "learning_rate": 6.25e-5,
        "learning_rate_decay": 1.0,
        "adam_epsilon": 1.5e-4,
        "batch_size": 32,
        "gamma": 0.99,
        "replay_size": 1_000_000,
        "steps_per_update": 4,
        "target_period": 8_000,
        "warmup_steps": 20_000,
        "epsilon_final": 0.01,
        "exploration_steps": 250_000,
        "loss": "squared",
        "eval_epsilon": 0.001,
        "eval_every": 100_000,
        "eval_episodes": 5,
        "final_episodes": 30,
        "keep": "last",
    },
}
