"""Default settings. They depend on the spaces and the algorithm, never on an environment's name."""

from dataclasses import dataclass
from typing import Any, Literal

from valuerl.settings.schema import Resolved, Settings, validate

# The built-in algorithms, each with its home in valuerl.agents.
ALGORITHMS = {
    "dqn": "rules:DQN",
    "ddqn": "rules:DoubleDQN",
    "softq": "rules:SoftQ",
    "mutual-ddqn": "rules:MutualDDQN",
    "rainbow": "rules:Rainbow",
    "qr-dqn": "rules:QuantileDQN",
    "munchausen": "rules:Munchausen",
    "iqn": "iqn:IQN",
    "pqn": "pqn:PQN",
    "discrete-sac": "discrete_sac:DiscreteSAC",
    "sac": "sac:SAC",
    "td3": "td3:TD3",
    "tqc": "tqc:TQC",
    "lambda-ac": "lambda_ac:LambdaActorCritic",
    "mixed-ac": "mixed_ac:MixedActorCritic",
    "bcq": "bcq:BCQ",
    "awac": "awac:AWAC",
    "mixed-awac": "awac:MixedAWAC",
}

BASELINE = "baseline"  # Stands for the algorithm where a study only scores a baseline.

Kind = Literal["vector", "tabular", "image", "grid", "box", "image-box"]
Recipe = dict[str, Any]


@dataclass(frozen=True)
class OfBudget:
    """A count of steps, as a share of the run's budget."""

    share: float
    least: int = 1
    most: int = 10**9

    def of(self, budget: int) -> int:
        return min(self.most, max(self.least, round(self.share * budget)))


SHARED: Recipe = {
    "eval_every": OfBudget(0.1, least=1_000),
    "eval_max_steps": OfBudget(1.0, least=1_000, most=10_000),
    "eval_episodes": 10,
    "final_episodes": 20,
    "log_every": OfBudget(0.01),
    "decay_steps": OfBudget(1.0),
    "num_envs": 16,
    "warmup_steps": 1_000,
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
    "builds_on": "ddqn",
    "keep": "recent",
    "normalize": True,
    "center_rewards": True,
    "trace": 0.9,
    "n_step": 16,
    "learning_rate_decay": 0.02,
}
_AUTO_Q: Recipe = _AUTO | {"dueling": True, "advantage_learning": 0.8, "share_parts": True}

# What `auto` adds.
AUTO: dict[Kind, Recipe] = {
    "vector": _AUTO_Q
    | {
        "steps": 180_000,
        "gamma": 0.995,
        "layer_norm": True,
        "learning_rate": 2e-3,
        "steps_per_update": 8,
        "tau": 1.0,
        "replay_size": OfBudget(1.0, least=200_000, most=1_000_000),
        "favor_recent": True,
        "advantage_learning": 0.65,
        "epsilon_final": 0.01,
        "tie_temperature": 0.15,
        "exploration_steps": OfBudget(0.06),
    },
    "tabular": _AUTO_Q | {"trace": 0.5, "n_step": 8, "trace_tolerance": 1.0},
    "image": _AUTO_Q
    | {
        "normalize_images": True,
        "slim_images": True,
        "hidden": (256,),
        "layer_norm": True,
        "advantage_learning": 0.5,
        "learning_rate": 4e-4,
        "learning_rate_decay": 0.1,
        "round_steps": 512,
        "tau": 1.0,
        "replay_size": OfBudget(0.5, least=100_000, most=1_000_000),
        "exploration_steps": OfBudget(0.15, most=100_000),
        "eval_episodes": 3,
    },
    "grid": _AUTO_Q
    | {
        "normalize_images": True,
        "learning_rate": 1e-3,
        "steps_per_update": 8,
        "target_period": 250,
    },
    "box": {"builds_on": "lambda-ac", "keep": "recent", "eval_episodes": 5},
    "image-box": _AUTO
    | {"builds_on": "sac", "leap": 0.1, "normalize_images": True, "layer_norm": True, "n_step": 8},
}
MIXED_AUTO: Recipe = {"builds_on": "mixed-ac"}  # On top, where actions mix choices and amounts.

# What a GRU changes in all those. Its batches are a few runs of steps, and so must be larger.
_RECURRENT: Recipe = {"batch_size": 256, "steps_per_update": 32, "max_grad_norm": 10}
_ON_IMAGES: Recipe = {"batch_size": 64, "steps_per_update": 8, "memory_span": 16}
RECURRENT: dict[Kind, Recipe] = {
    "vector": _RECURRENT,
    "box": {"n_step": 32, "memory_size": 32},
    "grid": _RECURRENT | {"batch_size": 128},
    "image": _RECURRENT | _ON_IMAGES,
    "image-box": _RECURRENT | _ON_IMAGES,
}

# What `auto` adds when nothing fixes its budget: the first one, and how far it may grow.
OPEN_ENDED: dict[Kind, Recipe] = {
    "vector": {"steps": 180_000, "eval_every": OfBudget(1 / 15), "steps_cap": 5_000_000},
    "tabular": {"steps": 100_000, "steps_cap": 2_000_000},
    "image": {"steps": 200_000, "steps_cap": 5_000_000},
    "grid": {"steps": 500_000, "steps_cap": 5_000_000},
    "box": {"steps": 64_000, "eval_every": OfBudget(1 / 8), "steps_cap": 5_000_000},
    "image-box": {"steps": 200_000, "steps_cap": 2_000_000},
}

# What `auto` builds on when it learns from a log alone, by the kind of the actions.
OFFLINE_AUTO = {"discrete": "bcq", "box": "awac", "mixed": "mixed-awac"}

# What any algorithm takes with a log and new steps.
WITH_A_LOG: Recipe = {"warmup_steps": 0}

# And with `init`. A replay of only the policy's own actions would let it forget the others' values.
WARM: Recipe = {"exploration_steps": 2_000}
WARM_AUTO: dict[Kind, Recipe] = {"vector": {"steps_per_update": 4}}


def offline(logged_steps: int, has_amounts: bool) -> Recipe:
    """A step is then an update. Scores don't pick the policy, since the environment only scores."""
    updates = min(20_000, max(2_000, int(round(logged_steps / 15, -3))))
    return {
        "steps": 3 * updates if has_amounts else updates,
        "round_steps": 50 if has_amounts else 25,
        "batch_size": 256,
        "keep": "last",
        "eval_every": OfBudget(0.2),
        "holdout": 0.2,
    }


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


def default_algo(preset: Recipe, kind: Kind) -> str:
    return "sac" if preset and kind in ("box", "image-box") else preset.get("algo", "auto")


def override(lower: Recipe, upper: Recipe) -> Recipe:
    """tau and target_period exclude each other, so either one replaces both."""
    if "tau" in upper or "target_period" in upper:
        lower = lower | {"tau": None, "target_period": None}
    return lower | upper


def scaled(settings: Resolved, steps: Any) -> Recipe:
    """The settings that move a run to another budget, with its schedules in proportion."""
    steps = validate(Settings, {"steps": steps}).steps
    in_use = settings.in_use()
    names = ("warmup_steps", "exploration_steps", "decay_steps", "eval_every", "log_every")
    ratio = steps / settings.steps
    moved = {name: max(1, round(in_use[name] * ratio)) for name in names if in_use.get(name)}
    if settings.eval_every:  # Episodes don't shrink, so a trial run would do little but evaluate.
        moved["eval_every"] = max(moved["eval_every"], min(steps // 10, settings.eval_every, 2_000))
    return {"steps": steps} | moved
