"""From what the user gave to the full settings of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, JsonValue

from valuerl.errors import IgnoredSetting, UsageError, unknown
from valuerl.settings import recipes
from valuerl.settings.recipes import Kind, OfBudget, Recipe
from valuerl.settings.schema import Settings, validate

ACTOR_CRITICS = ("discrete-sac", "sac")
# Settings that reach a rule as its own fields.
RULE_FIELDS = {
    "softq": ("alpha",),
    "mutual-ddqn": ("members", "mean_td", "kl_weight", "kl_temperature"),
}
_SWITCHES = ("scale_rewards", "center_rewards", "trace", "advantage_learning")
_SHARED_WITH_RULES = {name for names in RULE_FIELDS.values() for name in names}


@dataclass(frozen=True)
class Task:
    """What the settings need to know of an environment."""

    kind: Kind
    actions: int
    defaults: Recipe = field(default_factory=dict)  # From the simulator, such as a time limit.
    is_instance: bool = False
    takes_workers: bool = True
    masked: bool = False

    @property
    def has_box_actions(self) -> bool:
        return self.kind in ("box", "image-box")


class Resolved(Settings):
    """Settings with nothing left to decide."""

    base: str  # The algorithm that `algo` builds on, or a custom rule's reference.
    rule_settings: dict[str, JsonValue] = Field({})  # A custom rule's fields.

    @property
    def round_length(self) -> int:
        """Steps of each environment in one round."""
        return max(1, self.round_steps // self.num_envs)

    def in_use(self) -> dict[str, Any]:
        """The settings that have an effect, as JSON values."""
        return self.model_dump(mode="json", include=self.model_fields_set)


def resolve(given: Mapping[str, Any], task: Task, rule: type[BaseModel] | None = None) -> Resolved:
    """Explicit settings win over a preset, and a preset over the defaults."""
    explicit, rule_settings = check_given(given, rule)
    preset = recipes.PRESETS.get(explicit.get("preset", ""), {})
    algo = explicit.get("algo") or _default_algo(preset, task)
    own = recipes.AUTO[task.kind] if algo == "auto" else recipes.ALGORITHMS.get(algo, {})
    own = recipes.ALGORITHMS.get(own.get("base", ""), {}) | own
    # The agent must know the number of members too. A rule's other fields are its own affair.
    shared = {name: rule_settings[name] for name in rule_settings.keys() & {"members"}}

    values: Recipe = Settings().model_dump() | {"base": algo}
    chosen: Recipe = {}
    for layer in (recipes.SHARED, recipes.TEXTBOOK[task.kind], own, task.defaults, preset):
        chosen = override(chosen, layer)
    chosen = override(chosen, explicit | shared | {"algo": algo})
    values |= chosen | _derived(values | chosen, chosen, explicit, task)

    _check_actions(values["base"], algo, task)
    for name, need in _unused(values, task, rule_settings).items():
        # To turn off what is off anyway is no mistake.
        if name in explicit and (explicit[name] or name not in _SWITCHES):
            message = f"{algo} would ignore {name} here: it applies only {need}."
            raise IgnoredSetting(message).naming(name)
        del values[name]
    if rule:
        values["rule_settings"] = rule_settings
    resolved = validate(Resolved, {name: x for name, x in values.items() if x is not None})
    _check_together(resolved, task)
    return resolved


def check_given(
    given: Mapping[str, Any], rule: type[BaseModel] | None = None
) -> tuple[Recipe, Recipe]:
    """Validate each value alone. Returns the explicit settings, and a custom rule's fields."""
    given = {name: value for name, value in given.items() if value is not None}
    fields = set(rule.model_fields) if rule else set()
    if taken := fields & (Settings.model_fields.keys() - _SHARED_WITH_RULES):
        raise UsageError(f"The rule's field {min(taken)!r} is already a setting. Rename it.")
    for name in given.keys() - fields - Settings.model_fields.keys():
        raise IgnoredSetting(
            *unknown("setting", name, [*Settings.model_fields, *fields]).args
        ).naming(name)
    general = validate(Settings, {name: given[name] for name in given if name not in fields})
    if not rule and general.algo not in ("auto", *recipes.ALGORITHMS):
        raise unknown("algorithm", general.algo, ("auto", *recipes.ALGORITHMS))
    if general.tau and general.target_period:
        raise UsageError("Give tau or target_period, not both.")
    own = validate(rule, {name: given[name] for name in given if name in fields}) if rule else None
    return general.model_dump(exclude_unset=True), own.model_dump(mode="json") if own else {}


def _default_algo(preset: Recipe, task: Task) -> str:
    return "sac" if preset and task.has_box_actions else preset.get("algo", "auto")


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


def override(lower: Recipe, upper: Recipe) -> Recipe:
    """tau and target_period exclude each other, so either one replaces both."""
    if "tau" in upper or "target_period" in upper:
        lower = lower | {"tau": None, "target_period": None}
    return lower | upper


def _derived(values: Recipe, chosen: Recipe, explicit: Recipe, task: Task) -> Recipe:
    """Defaults that follow from other settings."""
    steps = values["steps"]
    derived = {
        name: min(value.most, max(value.least, round(value.share * steps)))
        for name, value in values.items()
        if isinstance(value, OfBudget)
    }
    values = values | derived
    soft = values["base"] == "softq" and values["alpha"] != "auto"
    final = chosen.get("temperature_final", values["alpha"] if soft else 1.0)
    entropy = -task.actions if task.has_box_actions else 0.3 * math.log(task.actions)
    derived |= {
        "temperature_final": final,
        "temperature_start": chosen.get("temperature_start", final),
        "target_entropy": chosen.get("target_entropy", entropy),
    }
    implied: Recipe = {}
    if "preset" not in explicit:
        # A short run still learns, and a small replay is not overrun in one round.
        implied["warmup_steps"] = min(values["warmup_steps"], steps // 2)
    implied["round_steps"] = max(1, min(values["round_steps"], values["replay_size"] // 4))
    if every := explicit.get("eval_every"):
        implied["round_steps"] = min(implied["round_steps"], every)
    if values["eval_every"] == 0:
        implied["final_episodes"] = 0
    implied["num_envs"] = 1 if task.is_instance else max(values["num_envs"], values["env_workers"])
    if not values["clip_rewards"] and not explicit.keys() & {"value_min", "value_max"}:
        implied |= recipes.ANY_REWARD_SCALE
    # Without a trace nothing corrects a sum of rewards, so only the user may ask for one.
    if "trace" in chosen and not (values["trace"] and _takes_trace(values)):
        implied["n_step"] = recipes.ALGORITHMS.get(values["algo"], {}).get("n_step", 1)
    elif values["trace"]:
        sizes = implied | explicit
        room = (values["replay_size"] - sizes["round_steps"]) // sizes["num_envs"] - 1
        wanted = (recipes.AUTO[task.kind] | chosen)["n_step"]
        implied["n_step"] = max(1, min(room, wanted))
    return derived | {name: implied[name] for name in implied.keys() - explicit.keys()}


def _takes_trace(values: Recipe) -> bool:
    """A traced return is one number for each step, worked out ahead of the updates."""
    one_learner = values["base"] != "discrete-sac" and values["members"] == 1
    parts = values["prioritized"] or values["munchausen"] or values["distribution"] != "none"
    return one_learner and not parts


def _unused(values: Recipe, task: Task, rule_settings: Recipe) -> dict[str, str]:
    """The settings that have no effect, each with the case in which it has one."""
    base = values["base"]
    q_agent = base not in ACTOR_CRITICS
    of_rule = {*RULE_FIELDS.get(base, ()), *rule_settings.keys() & {"members"}}
    epsilon_greedy = q_agent and values["behavior"] == "epsilon-greedy"
    boltzmann = q_agent and not epsilon_greedy
    cooling = boltzmann and values["temperature_start"] != values["temperature_final"]
    distribution = values["distribution"] if q_agent else "none"
    traced = bool(values["trace"]) and _takes_trace(values)
    cases = [
        (
            "trace",
            _takes_trace(values),
            "with one member, and without discrete-sac, prioritized, munchausen or a distribution",
        ),
        ("trace_tolerance center_rewards advantage_learning", traced, "with a trace above 0"),
        (
            "advantage_learning",
            base in ("dqn", "ddqn") and not task.masked,
            "to dqn and ddqn, without action masks",
        ),
        ("center_rewards", values["scale_rewards"], "with scale_rewards"),
        (
            "scale_rewards",
            distribution != "categorical",
            "without a categorical head's fixed atoms",
        ),
        ("behavior dueling noisy munchausen distribution", q_agent, "to Q-learning algorithms"),
        ("epsilon_final", epsilon_greedy, "to a Q agent with behavior epsilon-greedy"),
        ("temperature_start temperature_final", boltzmann, "to a Q agent with behavior boltzmann"),
        ("exploration_steps", epsilon_greedy or cooling, "when ε or the temperature changes"),
        ("alpha", not q_agent or "alpha" in of_rule, "to softq, discrete-sac and sac"),
        ("leap", base == "sac", "to sac"),
        ("critics", not q_agent, "to discrete-sac and sac"),
        ("alpha_start target_entropy", values["alpha"] == "auto", "with alpha auto"),
        *((name, name in of_rule, "to mutual-ddqn") for name in RULE_FIELDS["mutual-ddqn"]),
        ("kl_temperature", values["kl_weight"] > 0, "with a kl_weight above 0"),
        ("acting", "members" in of_rule, "to mutual-ddqn"),
        ("loss", distribution == "none", "without a distribution, which has its own loss"),
        ("atoms", distribution != "none", "with a distribution"),
        (
            "value_min value_max value_spacing",
            distribution == "categorical",
            "with distribution categorical",
        ),
        ("priority_exponent importance_exponent", values["prioritized"], "with prioritized replay"),
        (
            "decay_steps",
            values["prioritized"] or values["learning_rate_decay"] < 1 or traced,
            "with learning_rate_decay, a trace or prioritized replay",
        ),
        ("sticky_actions", "sticky_actions" in task.defaults, "to Atari and MinAtar games"),
        ("eval_epsilon", not task.has_box_actions, "to discrete actions"),
        ("env_workers", task.takes_workers, "to environments that step in Python"),
    ]
    return {name: need for names, used, need in cases[::-1] if not used for name in names.split()}


def _check_actions(base: str, algo: str, task: Task) -> None:
    if task.has_box_actions and base != "sac":
        raise UsageError(f"{algo} needs discrete actions, and these are a Box. Use sac or auto.")
    if not task.has_box_actions and base == "sac":
        raise UsageError("sac needs Box actions, and these are discrete. Use discrete-sac or auto.")


def _check_together(settings: Resolved, task: Task) -> None:
    s = settings
    least_replay = (s.round_length + s.n_step) * s.num_envs
    most_entropy = task.actions * math.log(2) if task.has_box_actions else math.log(task.actions)
    faults = [
        (
            s.alpha == "auto" and s.base not in ACTOR_CRITICS,
            f"{s.algo} needs a number for alpha. Only discrete-sac and sac can learn it.",
        ),
        (
            s.alpha == "auto" and s.target_entropy > most_entropy,
            f"No policy reaches target_entropy {s.target_entropy}: the most is {most_entropy:.3f}.",
        ),
        (s.base == "mutual-ddqn" and s.members < 2, "mutual-ddqn needs 2 or more members."),
        (s.value_min >= s.value_max, "value_min must be below value_max."),
        (
            s.replay_size < least_replay,
            f"replay_size {s.replay_size} doesn't hold one round of steps. Raise it to "
            f"{least_replay}, or lower num_envs or round_steps.",
        ),
        (s.env_workers > s.num_envs, "env_workers can't exceed num_envs."),
        (s.stop_score is not None and not s.eval_every, "stop_score needs eval_every above 0."),
        (
            task.is_instance and (s.num_envs > 1 or s.env_workers > 0 or bool(s.env_kwargs)),
            "An environment instance is used as it is. For num_envs, env_workers or env_kwargs, "
            "pass a function that makes one.",
        ),
    ]
    for is_fault, message in faults:
        if is_fault:
            raise UsageError(message)
