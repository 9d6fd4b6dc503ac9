"""Every setting, with its type, limits and help. Python, TOML and the command line share these.

A field's default is its neutral value: what holds when a run doesn't use the setting, or was
stored before it existed. The defaults that users get are in `recipes`.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from valuerl.errors import UsageError, unknown
from valuerl.settings.environment import EnvKwargs, Wrappers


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


Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=0, le=1_000_000_000)]
Size = Annotated[Whole, Field(ge=1, le=1_000_000_000)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Layers = Annotated[
    tuple[Annotated[Whole, Field(ge=1, le=16_384)], ...],
    BeforeValidator(_layers),
    Field(max_length=32),
]


def _setting(default: Any, group: str, text: str, **limits: Any) -> Any:
    return Field(default, title=group, description=text, **limits)


class Settings(BaseModel):
    """Counts of steps are real environment transitions, summed over the parallel environments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    algo: str = _setting("auto", "Common", "An algorithm's name, or my_module:MyRule.")
    preset: Literal["soft-q-paper", "mutual-paper"] | None = _setting(
        None, "Common", "A paper's settings. Explicit settings win over it."
    )
    steps: Size = _setting(1, "Common", "The training budget.")
    seed: Seed = _setting(0, "Common", "The same seed gives the same run on one machine.")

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
    stop_score: Real | None = _setting(None, "Run", "Stop once an evaluation reaches this score.")
    checkpoint_seconds: Annotated[Real, Field(ge=0)] = _setting(
        120.0, "Run", "Time between checkpoints; 0 saves after every round."
    )
    keep_replay: bool = _setting(True, "Run", "Keep the replay in a finished run, for `resume`.")
    log_every: Size = _setting(1, "Run", "Steps between the rows of training.csv.")
    tensorboard: bool = _setting(False, "Run", "Also write TensorBoard logs.")
    device: Literal["auto", "cpu", "gpu"] = _setting(
        "auto", "Run", "Where to learn. `auto` takes a GPU only for work that gains from one."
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
    clip_rewards: bool = _setting(False, "Environment", "Learn from rewards clipped to [−1, 1].")
    sticky_actions: Share = _setting(0.0, "Environment", "Chance that Atari repeats an action.")
    normalize: bool = _setting(
        False, "Environment", "Standardise vector observations by their running statistics."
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
    learning_rate: Positive = _setting(3e-4, "Learning", "Adam's step size.")
    learning_rate_decay: Share = _setting(
        1.0, "Learning", "The learning rate falls linearly to this share of itself; 1 is constant."
    )
    decay_steps: Size = _setting(
        1, "Learning", "Steps over which the learning rate, importance exponent and tolerance move."
    )
    adam_epsilon: Positive = _setting(1e-8, "Learning", "Added to Adam's denominator.")
    batch_size: Size = _setting(256, "Learning", "Transitions in each update.", le=65_536)
    replay_size: Size = _setting(1_000_000, "Learning", "Steps that the replay holds.")
    warmup_steps: Count = _setting(0, "Learning", "Random steps before the first update.")
    steps_per_update: Annotated[Real, Field(ge=1 / 64)] = _setting(
        1.0, "Learning", "Steps for each gradient update; 0.5 is two updates a step."
    )
    hidden: Layers = _setting((128, 128), "Learning", "Widths of the hidden layers.")
    n_step: Size = _setting(1, "Learning", "Steps that a return looks ahead.", le=100)
    trace: Share = _setting(
        0.0, "Learning", "λ of returns that stop where the policy would differ; 0 for plain sums."
    )
    trace_tolerance: Annotated[Real, Field(ge=0)] = _setting(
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
    max_grad_norm: Annotated[Real, Field(ge=0)] = _setting(
        0.0, "Learning", "Clips each network's gradient norm; 0 for none."
    )

    behavior: Literal["epsilon-greedy", "boltzmann"] = _setting(
        "boltzmann", "Acting", "How a Q agent explores."
    )
    epsilon_final: Share = _setting(0.0, "Acting", "ε falls linearly from 1 to this.")
    temperature_start: Positive = _setting(
        1.0, "Acting", "The first Boltzmann temperature. Default: the final one."
    )
    temperature_final: Positive = _setting(
        1.0, "Acting", "The last Boltzmann temperature. Default: alpha, or else 1."
    )
    exploration_steps: Count = _setting(0, "Acting", "Steps over which ε or the temperature falls.")

    layer_norm: bool = _setting(False, "Parts", "LayerNorm in each hidden layer.")
    dueling: bool = _setting(False, "Parts", "Q as a state value plus centred advantages.")
    noisy: bool = _setting(False, "Parts", "Noisy dense layers, with factorised Gaussian noise.")
    munchausen: Share = _setting(0.0, "Parts", "Weight of the Munchausen bonus; 0 for none.")
    advantage_learning: Annotated[Share, Field(lt=1)] = _setting(
        0.0, "Parts", "Widens the gaps between actions inside the network; 0 for none."
    )
    distribution: Literal["none", "quantile", "categorical"] = _setting(
        "none", "Parts", "Learn the distribution of the return, not only its mean."
    )
    atoms: Size = _setting(51, "Parts", "Quantiles or categories in it.", ge=2, le=1000)
    value_min: Real = _setting(
        -10.0,
        "Parts",
        "The lowest categorical atom. Default: −10, or −5,000 with unclipped rewards.",
    )
    value_max: Real = _setting(10.0, "Parts", "The highest categorical atom. Default: 10 or 5,000.")
    value_spacing: Literal["even", "log"] = _setting(
        "even", "Parts", "Of the atoms. Default: log for the wide default bounds, or else even."
    )
    prioritized: bool = _setting(False, "Parts", "Replay transitions by their error.")
    priority_exponent: Share = _setting(0.5, "Parts", "Priority is the error to this power.")
    importance_exponent: Share = _setting(
        0.4, "Parts", "Corrects for priorities; rises from this to 1."
    )

    alpha: Annotated[Real, Field(ge=1e-12)] | Literal["auto"] = _setting(
        0.2, "Soft", "The entropy weight α. `auto` learns it, in discrete-sac and sac."
    )
    alpha_start: Positive = _setting(
        0.2, "Soft", "Where a learned α starts. It counts in typical rewards with scale_rewards."
    )
    target_entropy: Real = _setting(
        0.0, "Soft", "What a learned α aims at. Default: 0.3 log|A|, or −1 for each Box dimension."
    )
    leap: Annotated[Real, Field(ge=0)] = _setting(
        0.0, "Soft", "Draws sac's actor to random actions that the critics rate above its own."
    )
    critics: Size = _setting(1, "Soft", "Critics, of which the lowest counts.", le=16)

    members: Size = _setting(1, "Mutual", "Networks that learn together.", le=32)
    mean_td: bool = _setting(True, "Mutual", "Bootstrap from the mean of the members' targets.")
    kl_weight: Annotated[Real, Field(ge=0)] = _setting(
        1.0, "Mutual", "Weight of the KL to the other members; 0 for none."
    )
    kl_temperature: Positive = _setting(1.0, "Mutual", "Temperature of the softmax in the KL.")
    acting: Literal["turns", "mean"] = _setting(
        "turns", "Mutual", "Members act a round each in turn, or together by their mean Q."
    )


Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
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
