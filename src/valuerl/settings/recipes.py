"""Default settings. They depend on the spaces and the algorithm, never on an environment's name."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["vector", "tabular", "image", "grid", "box", "image-box"]
Recipe = dict[str, Any]


@dataclass(frozen=True)
class OfBudget:
    """A count of steps, as a share of the run's budget."""

    share: float
    least: int = 1
    most: int = 10**9


SHARED: Recipe = {
    "eval_every": OfBudget(0.1, least=1_000),
    "eval_max_steps": OfBudget(1.0, least=1_000, most=10_000),
    "eval_episodes": 10,
    "final_episodes": 20,
    "log_every": OfBudget(0.01),
    "decay_steps": OfBudget(1.0),
    "num_envs": 16,
    "warmup_steps": 1_000,
    "behavior": "epsilon-greedy",
    "epsilon_final": 0.05,
    "exploration_steps": OfBudget(0.2),
    "scale_rewards": True,
    "trace_tolerance": 5.0,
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
    "image-box": {
        "steps": 200_000,
        "num_envs": 4,
        "round_steps": 128,
        "eval_episodes": 5,
        "final_episodes": 10,
        "checkpoint_seconds": 300,
        "hidden": (256, 128),
        "learning_rate": 5e-4,
        "learning_rate_decay": 0.05,
        "batch_size": 32,
        "replay_size": 100_000,
        "warmup_steps": 2_000,
        "steps_per_update": 4,
        "tau": 0.02,
    },
}

# Traces carry a late reward back quickly. With no Huber loss and no bonus, Q is an expected return.
_AUTO: Recipe = {
    "base": "ddqn",
    "keep": "recent",
    "normalize": True,
    "center_rewards": True,
    "trace": 0.9,
    "n_step": 16,
    "learning_rate_decay": 0.02,
}
_AUTO_Q: Recipe = _AUTO | {"dueling": True, "advantage_learning": 0.8}
_AUTO_VECTOR: Recipe = {
    "num_envs": 4,
    "layer_norm": True,
    "learning_rate": 2e-3,
    "batch_size": 64,
}

# What `auto` adds. `base` is the algorithm that it builds on.
AUTO: dict[Kind, Recipe] = {
    "vector": _AUTO_Q
    | _AUTO_VECTOR
    | {
        "steps": 180_000,
        "gamma": 0.995,
        "steps_per_update": 8,
        "replay_size": OfBudget(0.3, least=30_000),
        "advantage_learning": 0.65,
        "epsilon_final": 0.01,
        "exploration_steps": OfBudget(0.25),
    },
    "tabular": _AUTO_Q | {"trace": 0.5, "n_step": 8, "trace_tolerance": 1.0},
    "image": _AUTO_Q
    | {"normalize_images": True, "n_step": 8, "learning_rate": 2.5e-4, "learning_rate_decay": 0.1},
    "grid": _AUTO_Q
    | {
        "normalize_images": True,
        "learning_rate": 1e-3,
        "steps_per_update": 8,
        "target_period": 250,
    },
    "box": _AUTO
    | _AUTO_VECTOR
    | {
        "base": "sac",
        "leap": 0.1,
        "steps": 130_000,
        "warmup_steps": 5_000,
        "steps_per_update": 4,
        "replay_size": OfBudget(0.2, least=30_000),
    },
    "image-box": _AUTO
    | {"base": "sac", "leap": 0.1, "normalize_images": True, "layer_norm": True, "n_step": 8},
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

_AS_PUBLISHED: Recipe = {"scale_rewards": False}

PRESETS: dict[str, Recipe] = {
    "soft-q-paper": {
        "algo": "softq",
        **_AS_PUBLISHED,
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
        **_AS_PUBLISHED,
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
