"""The settings that all algorithms share. Each algorithm declares its own, in the same way.

A field's default is its neutral value: what holds when a run doesn't use the setting, or was
stored before it existed. The defaults that users get are in `recipes` and in the algorithms.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from valuerl.errors import UsageError, unknown
from valuerl.imports import reference_of
from valuerl.settings.environment import EnvKwargs, Wrappers
from valuerl.settings.references import Columns, Data, Names, Place


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)  # People write 1e6.
    return _number(value)


def _layers(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").replace("x", " ").split()
    return [value] if isinstance(value, int) else value


def _memory(value: Any) -> Any:
    text = str(value).strip().lower()
    if text != "gru" and not (text.isdecimal() and int(text) <= 256):
        raise ValueError("should be gru, or a number of steps up to 256")
    return text if text == "gru" else int(text)


def _named(code: Any) -> Any:
    if hasattr(code, "init") and hasattr(code, "update"):
        raise ValueError(
            "give a function from a learning rate to the optimiser, such as optax.adam"
        )
    return reference_of(code) if callable(code) else code


Code = Annotated[str, BeforeValidator(_named)]  # A class or a function is stored by its name.
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
Weight = Annotated[Real, Field(ge=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=0, le=1_000_000_000)]
Size = Annotated[Whole, Field(ge=1, le=1_000_000_000)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Memory = Annotated[Annotated[int, Field(ge=0, le=256)] | Literal["gru"], BeforeValidator(_memory)]
Layers = Annotated[
    tuple[Annotated[Whole, Field(ge=1, le=16_384)], ...],
    BeforeValidator(_layers),
    Field(max_length=32),
]


def setting(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


def _setting(default: Any, group: str, text: str, **limits: Any) -> Any:
    return setting(default, text, title=group, **limits)


class Settings(BaseModel):
    """Counts of steps are real environment transitions, summed over the parallel environments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    algo: str = _setting("auto", "Common", "An algorithm's name, or my_module:MyAlgorithm.")
    preset: Literal["soft-q-paper", "mutual-paper"] | None = _setting(
        None, "Common", "A paper's settings. Explicit settings win over it."
    )
    steps: Size = _setting(1, "Common", "The training budget.")
    steps_cap: Count = _setting(
        0, "Common", "The budget doubles while the run improves, up to this; 0 keeps it fixed."
    )
    seed: Seed = _setting(0, "Common", "The same seed gives the same run on one machine.")

    patient_steps: Count = _setting(
        0, "Run", "Below this, the budget also doubles if the run has learned nothing yet."
    )
    eval_every: Count = _setting(0, "Run", "Steps between evaluations; 0 for none.")
    eval_episodes: Size = _setting(1, "Run", "Episodes in each evaluation.", le=100_000)
    final_episodes: Count = _setting(
        0, "Run", "Fresh episodes that score the kept policy at the end.", le=100_000
    )
    eval_epsilon: Share = _setting(0.0, "Run", "Share of random actions in evaluation.")
    eval_max_steps: Size = _setting(
        10_000, "Run", "Cuts an evaluation episode. Default: the time limit, or else up to 10,000."
    )
    keep: Literal["best", "recent", "last"] = _setting(
        "best", "Run", "The policy's checkpoint. `recent` is the latest that is not clearly worse."
    )
    stop_score: Real | None = _setting(
        None, "Run", "Stop once an evaluation reaches this score, and new episodes confirm it."
    )
    checkpoint_seconds: Weight = _setting(
        120.0, "Run", "Time between checkpoints; 0 saves after every round."
    )
    keep_replay: bool = _setting(True, "Run", "Keep the replay in a finished run, for `resume`.")
    log_every: Size = _setting(1, "Run", "Steps between the rows of training.csv.")
    tensorboard: bool = _setting(False, "Run", "Also write TensorBoard logs.")
    device: Literal["auto", "cpu", "gpu"] = _setting(
        "auto", "Run", "Where to learn. `auto` takes a GPU only for work that gains from one."
    )

    data: Data | None = _setting(
        None, "Logs", "A log to learn from: a CSV or Parquet file, minari:ID, or a DataFrame."
    )
    offline: bool = _setting(
        False, "Logs", "Learn from the log alone, so that the environment only scores."
    )
    columns: Columns | None = _setting(
        None, "Logs", "Your table's names for action, reward, episode, terminated and truncated."
    )
    ignore: Names | None = _setting(None, "Logs", "Columns to leave out.")
    decimal: Literal[".", ","] | None = _setting(
        None, "Logs", "The table's decimal mark, where its numbers leave that open."
    )
    action_kind: Literal["discrete", "box"] | None = _setting(
        None, "Logs", "Without an environment. Default: discrete for words, or up to 32 values."
    )
    holdout: Annotated[Share, Field(le=0.9)] = _setting(
        0.0, "Logs", "Share of the episodes that estimate the value. Default: 0.2, or 40,000 steps."
    )
    data_share: Annotated[Share, Field(gt=0, le=0.9)] = _setting(
        0.5, "Logs", "The log's share of the steps that enter the replay, beside new ones."
    )
    init: Place | None = _setting(
        None, "Logs", "A run or a policy file whose weights this run begins with."
    )
    baseline: Code | None = _setting(
        None, "Logs", "random, or your rule as my_module:function. It plays the final episodes too."
    )
    track: Names | None = _setting(
        None, "Logs", "Keys of `info`, each summed over an episode for the logs and reports."
    )

    simulator: Literal["gymnasium", "envpool", "gymnax"] = _setting(
        "gymnasium", "Environment", "Whose version of the environment to train on."
    )
    env_kwargs: EnvKwargs = _setting({}, "Environment", "Passed to the environment.")
    wrappers: Wrappers = _setting(
        [], "Environment", "Gymnasium wrappers, innermost first, each as my_module:Name."
    )
    num_envs: Size = _setting(1, "Environment", "Parallel environments.", le=4096)
    env_workers: Count = _setting(
        0, "Environment", "Processes that step the environments; 0 steps them here.", le=256
    )
    round_steps: Size = _setting(
        256, "Environment", "Steps collected between stretches of learning.", le=65_536
    )
    overlap: bool = _setting(
        True, "Environment", "Act with weights one round old, so that learning can run meanwhile."
    )
    short_start: Share = _setting(
        0.0, "Environment", "Cuts most episodes at this share of their environment's steps so far."
    )
    clip_rewards: bool = _setting(False, "Environment", "Learn from rewards clipped to [−1, 1].")
    sticky_actions: Share = _setting(0.0, "Environment", "Chance that Atari repeats an action.")
    normalize: bool = _setting(
        False, "Environment", "Standardise vector observations by their running statistics."
    )
    damp_spikes: bool = _setting(
        False, "Environment", "Turn down features that mostly stand still and sometimes jump."
    )
    normalize_images: bool = _setting(
        False, "Environment", "Centre each pixel, and scale each channel, by running statistics."
    )
    scale_rewards: bool = _setting(
        False, "Environment", "Learn values in units of the typical reward. You still see your own."
    )
    center_rewards: bool = _setting(
        False, "Environment", "Set the mean reward aside while all episodes are equally long."
    )

    gamma: Share = _setting(0.99, "Learning", "The discount.")
    optimizer: Code = _setting(
        "adam",
        "Learning",
        "soap, an Optax optimiser's name, or a function from a learning rate to one.",
    )
    learning_rate: Positive = _setting(3e-4, "Learning", "The optimiser's step size.")
    learning_rate_decay: Share = _setting(
        1.0, "Learning", "The learning rate falls linearly to this share of itself; 1 is constant."
    )
    decay_steps: Size = _setting(
        1, "Learning", "Steps over which the learning rate, importance exponent and tolerance move."
    )
    adam_epsilon: Positive = _setting(1e-8, "Learning", "Added to Adam's denominator.")
    batch_size: Size = _setting(256, "Learning", "Transitions in each update.", le=65_536)
    replay_size: Size = _setting(1_000_000, "Learning", "Steps that the replay holds.")
    favor_recent: bool = _setting(
        False,
        "Learning",
        "Replay a step in proportion to its place, from the oldest to the newest.",
    )
    warmup_steps: Count = _setting(0, "Learning", "Random steps before the first update.")
    steps_per_update: Annotated[Real, Field(ge=1 / 64)] = _setting(
        1.0, "Learning", "Steps for each gradient update; 0.5 is two updates a step."
    )
    n_step: Size = _setting(1, "Learning", "Steps that a return looks ahead.", le=100)
    trace: Share = _setting(
        0.0, "Learning", "λ of returns that stop where the policy would differ; 0 for plain sums."
    )
    trace_tolerance: Weight = _setting(
        0.0, "Learning", "The gap in Q that a trace lets pass at first, in typical TD errors."
    )
    tau: Annotated[Share, Field(gt=0)] | None = _setting(
        None, "Learning", "Polyak rate of the target network, per update."
    )
    target_period: Size | None = _setting(
        None, "Learning", "Steps between hard copies of the target network, in place of tau."
    )
    loss: Literal["squared", "half-squared", "huber"] = _setting(
        "squared", "Learning", "The loss on the TD error."
    )
    max_grad_norm: Weight = _setting(
        0.0, "Learning", "Clips each network's gradient norm; 0 for none."
    )
    precision: Literal["float32", "tf32", "bfloat16"] = _setting(
        "float32", "Learning", "Of the layers' products in learning. On a CPU, tf32 is float32."
    )

    network: Code | None = _setting(
        None, "Network", "Your own encoder, in Equinox or Flax NNX, as my_module:Name."
    )
    hidden: Layers = _setting((128, 128), "Network", "Widths of the hidden layers.")
    layer_norm: bool = _setting(False, "Network", "LayerNorm in each hidden layer.")
    joint_actions: Size = _setting(
        4096,
        "Network",
        "The most combinations of an action's parts that have a value each. Beyond, parts add up.",
        le=4096,
    )
    slim_images: bool = _setting(
        False,
        "Network",
        "Shrink large images to 40 to 79 pixels, for three small convolutions.",
    )
    layer_norm_images: bool = _setting(
        False, "Network", "LayerNorm over the channels, after each convolution."
    )

    memory: Memory = _setting(
        0, "Memory", "How many of its last observations, actions and rewards it sees, or gru."
    )
    memory_size: Size = _setting(64, "Memory", "The width of each GRU.", le=4096)
    memory_span: Size = _setting(
        64, "Memory", "The earlier steps that a GRU reads before each that it learns from.", le=4096
    )

    prioritized: bool = _setting(False, "Priorities", "Replay transitions by their error.")
    priority_exponent: Share = _setting(0.5, "Priorities", "Priority is the error to this power.")
    importance_exponent: Share = _setting(
        0.4, "Priorities", "Corrects for priorities; rises from this to 1."
    )


class Resolved(Settings):
    """Settings with nothing left to decide. Its extras are the algorithm's own."""

    model_config = ConfigDict(extra="allow")

    builds_on: str  # The algorithm that `algo` stands for, which differs only for `auto`.

    @property
    def round_length(self) -> int:
        """Steps of each environment in one round."""
        return max(1, self.round_steps // self.num_envs)

    @property
    def recall(self) -> int:
        """The steps that learning reads for one state: its own, and those before it."""
        return self.memory_span + 2 if self.memory == "gru" else self.memory

    @property
    def log_lanes(self) -> int:
        """The columns of the replay in which a log goes round, beside the environments'."""
        share = self.data_share / (1 - self.data_share)
        return max(1, round(self.num_envs * share)) if self.data and not self.offline else 0

    def in_use(self) -> dict[str, Any]:
        """The settings that have an effect, as JSON values."""
        return self.model_dump(mode="json", include=self.model_fields_set)


def validate[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Check values against a pydantic model, and name the first mistake in one message."""
    for name in values:
        if name not in model.model_fields:
            raise unknown("setting", name, model.model_fields)
    try:
        return model(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    name = str(error["loc"][0]) if error["loc"] else model.__name__
    if error["type"] == "missing":
        raise UsageError(f"The setting {name} is required.")
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        raise unknown(name, error["input"], choices)
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise UsageError(f"Bad {name} {values.get(name, error['input'])!r}: {reason}.")
