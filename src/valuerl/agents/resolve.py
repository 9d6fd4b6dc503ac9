"""From what the user gave to an algorithm with all its settings."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from valuerl.agents import catalog
from valuerl.agents.algorithm import Algorithm, Condition, Setup
from valuerl.agents.optimizers import Optimizer, by_optax_name, takes_adam_epsilon
from valuerl.errors import UsageError, blaming, unknown
from valuerl.networks.convolution import has_large_images
from valuerl.settings import recipes
from valuerl.settings.logged import log_conditions
from valuerl.settings.recipes import Kind, OfBudget, Recipe, override
from valuerl.settings.schema import Resolved, Settings, validate
from valuerl.spaces.action_spaces import MOST_JOINT, with_choices
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import MAX_INPUTS

ACTIONS = {  # As needed, as found, and an algorithm for them.
    "discrete": ("discrete actions", "discrete", "discrete-sac"),
    "box": ("Box actions", "a Box", "sac"),
    "mixed": ("actions with both discrete and Box parts", "mixed", "mixed-ac"),
}
FACTORING = "to auto, mixed-ac and the rules without a distribution, such as ddqn"


class Code(NamedTuple):
    """The user's classes and functions. The settings keep only their names."""

    algo: Any = None
    network: Any = None
    optimizer: Any = None


@dataclass(frozen=True)
class Task:
    """What the settings need to know of an environment."""

    spaces: Spaces
    observation_space: str | None = None  # As text, if a user's network needs it.
    defaults: Recipe = field(default_factory=dict)  # From the simulator, such as a time limit.
    is_instance: bool = False
    takes_workers: bool = True
    has_memory: bool = False
    has_env: bool = True
    auto: Recipe | None = None  # What `auto` adds, where a log or a stored policy decides that.

    @property
    def kind(self) -> Kind:
        spaces = self.spaces
        if spaces.actions.kind != "discrete":
            return "image-box" if spaces.has_images else "box"
        if spaces.has_images:
            return "image" if has_large_images(spaces) else "grid"
        is_table = all(leaf.kind == "category" for leaf in spaces.leaves) and not self.has_memory
        return "tabular" if is_table else "vector"

    @property
    def usual_auto(self) -> Recipe:
        """What `auto` adds, where no log or stored policy decides that."""
        is_mixed = self.spaces.actions.kind == "mixed"
        return recipes.AUTO[self.kind] | (recipes.MIXED_AUTO if is_mixed else {})


def check_given(given: Mapping[str, Any], optional: Collection[str] = ()) -> Recipe:
    """All that can be checked with no environment. Returns the explicit settings."""
    given = {name: value for name, value in given.items() if value is not None}
    own: Mapping[str, Any] = {}
    if (algo := given.get("algo", "auto")) != "auto":
        found = catalog.find_algorithm(algo)
        fields = algo.model_dump(exclude_unset=True) if isinstance(algo, Algorithm) else {}
        own, given = found.model_fields, fields | given | {"algo": catalog.name_of(found)}
    if "optimizer" in given:
        given["optimizer"] = by_optax_name(given["optimizer"])
    shared = {name: given.pop(name) for name in given.keys() & Settings.model_fields.keys()}
    for name in given:
        if name not in own and name not in optional and not catalog.takers_of(name):
            raise unknown(
                "setting", name, [*Settings.model_fields, *own, *catalog.built_in_fields()]
            )
    general = validate(Settings, shared)
    if general.tau and general.target_period:
        raise UsageError("Give tau or target_period, not both.")
    return general.model_dump(exclude_unset=True) | given


def resolve(
    explicit: Recipe, task: Task, code: Code, optional: Collection[str] = ()
) -> tuple[Algorithm, dict[str, str]]:
    """Explicit settings win over a preset, and a preset over the defaults.

    One that doesn't apply is an error, unless it is `optional`. Those come back with the reason.
    """
    task = replace(task, has_memory=bool(explicit.get("memory")))
    preset = recipes.PRESETS.get(explicit.get("preset", ""), {})
    algo = explicit.get("algo") or recipes.default_algo(preset, task.kind)
    auto: Recipe = {}
    if algo == "auto":
        budget = _open_ended(task.defaults | preset | explicit, task.kind)
        auto = (task.auto or task.usual_auto) | budget
    builds_on = str(auto.get("builds_on", algo))
    kind = code.algo or catalog.built_in(builds_on)
    _check_actions(kind, algo, task.spaces)

    def bound(values: Recipe) -> Algorithm:
        return bind(kind, values | {"algo": algo, "builds_on": builds_on}, task, code)

    chosen = _layered(kind, task, auto, preset, explicit)
    values = bound(chosen).implied(chosen.keys()) | chosen
    values |= _fitted(bound(values).settings, explicit, task)
    unused = _unused(bound(values), task)
    if values.get("trace") and "trace" not in unused:
        values |= _without(
            {"n_step": _window_length(bound(values).settings, chosen, task)}, explicit
        )
    else:
        values = _untraced(values, _layered(kind, task, {}, preset, explicit), explicit)
    # What one setting's absence leaves without effect goes too.
    while not (more := _unused(bound(_without(values, unused)), task)).keys() <= unused.keys():
        unused = more | unused

    ignored = _ignored(kind, algo, explicit, unused)
    for name in [name for name in ignored if name not in optional]:
        raise UsageError(ignored[name])
    if ignored:
        algorithm, others = resolve(_without(explicit, ignored), task, code, optional)
        return algorithm, ignored | others
    every = Settings().model_dump(exclude_none=True) | dict(bound(values)) | values
    algorithm = bound(_without(every, unused))
    for fault in (*algorithm.faults(), *_faults(algorithm, task)):
        raise UsageError(fault)
    return algorithm, {}


def bind(kind: type[Algorithm], values: Mapping[str, Any], task: Task, code: Code) -> Algorithm:
    """The algorithm with exactly these settings in use, and all others at their neutral values."""
    shared = {name: x for name, x in values.items() if name in Resolved.model_fields}
    own = {name: x for name, x in values.items() if name not in shared}
    algorithm = validate(kind, catalog.neutral_values(kind) | own)
    with blaming(f"The fields of {kind.__name__} are stored as JSON, so use names for functions"):
        stored = algorithm.model_dump(mode="json", include=set(own))
    s = Resolved(**validate(Resolved, shared).model_dump(exclude_unset=True), **stored)
    optimizer, family = Optimizer.of(s, code.optimizer), catalog.family_of(kind)
    spaces = task.spaces
    if spaces.choices and len(spaces.choices.sizes) > 1:
        factored = spaces.choices.combinations > s.joint_actions
        spaces = replace(spaces, actions=with_choices(spaces.actions, factored=factored))
    algorithm._setup = Setup(s, spaces, optimizer, family, code.network, task.observation_space)
    return algorithm


def _layered(
    kind: type[Algorithm], task: Task, auto: Recipe, preset: Recipe, explicit: Recipe
) -> Recipe:
    """The algorithm's settings, from the most general defaults to the explicit ones."""
    known = {*Settings.model_fields, *kind.model_fields}
    defaults = catalog.defaults_of(kind, task.kind)
    for name in defaults.keys() - known:
        raise unknown(f"setting in {kind.__name__}.defaults:", name, known)
    # A user's field may mean something else than the paper's setting of that name.
    paper = {name: preset[name] for name in preset.keys() - catalog.users_fields(kind)}
    chosen = recipes.SHARED
    is_recurrent = explicit.get("memory") == "gru" and kind.source == "replay"
    usual = (
        recipes.TEXTBOOK[task.kind],
        defaults,
        auto,
        recipes.RECURRENT[task.kind] if is_recurrent else {},
    )
    for layer in (*usual, task.defaults, paper, explicit):
        chosen = override(chosen, layer)
    steps = chosen["steps"]
    chosen = {name: x.of(steps) if isinstance(x, OfBudget) else x for name, x in chosen.items()}
    return {name: x for name, x in chosen.items() if name in known and x is not None}


def _ignored(
    kind: type[Algorithm], algo: str, explicit: Recipe, unused: Mapping[str, str]
) -> dict[str, str]:
    """The explicit settings that would have no effect, each with a sentence that says so."""
    needs = dict(unused)
    for name in explicit.keys() - {*Settings.model_fields, *kind.model_fields}:
        takers = catalog.takers_of(name)
        needs[name] = f"to {', '.join(takers)}" if takers else "to other algorithms"
    return {
        name: f"{algo} would ignore {name} here: it applies only {needs[name]}."
        for name in explicit
        if name in needs and not _turns_off(name, explicit[name])
    }


def _open_ended(given: Recipe, kind: Kind) -> Recipe:
    """`auto`'s budget grows, unless it is given or there are no evaluations to go by."""
    if "steps" in given or 0 in (given.get("steps_cap"), given.get("eval_every")):
        return {}
    recipe = recipes.OPEN_ENDED[kind]
    steps = max(recipe["steps"], 4 * given.get("warmup_steps", 0))
    cap = given.get("steps_cap") or max(recipe["steps_cap"], steps)
    patient_steps = 0 if given.get("init") else 4 * steps  # A warm start may have nothing to learn.
    return recipe | {"steps": min(steps, cap), "steps_cap": cap, "patient_steps": patient_steps}


def _without(values: Recipe, names: Collection[str]) -> Recipe:
    return {name: value for name, value in values.items() if name not in names}


def _turns_off(name: str, value: Any) -> bool:
    """To turn off a part that `auto` may turn on is no mistake, even where it is off anyway."""
    parts = ("scale_rewards", "center_rewards", "trace", "advantage_learning", "steps_cap")
    return name in parts and value in (0, "0", "0.0")


def _fitted(s: Resolved, explicit: Recipe, task: Task) -> Recipe:
    """Defaults that give way to other settings."""
    fitted: Recipe = {}
    if "preset" not in explicit:
        fitted["warmup_steps"] = min(s.warmup_steps, s.steps // 2)  # A short run still learns.
    # A small replay is not overrun in one round.
    fitted["round_steps"] = max(1, min(s.round_steps, s.replay_size // 4))
    if every := explicit.get("eval_every"):
        fitted["round_steps"] = min(fitted["round_steps"], every)
    if s.eval_every == 0 and not (s.baseline and task.has_env):
        fitted["final_episodes"] = 0
    fitted["num_envs"] = 1 if task.is_instance else max(s.num_envs, s.env_workers)
    if s.network:  # It may rely on what the values mean, such as flags or equal slots of a set.
        fitted["normalize"] = False
    return _without(fitted, explicit)


def _window_length(s: Resolved, chosen: Recipe, task: Task) -> int:
    room = (s.replay_size - s.round_steps) // s.num_envs - 1
    return max(1, min(room, ({"n_step": 16} | recipes.AUTO[task.kind] | chosen)["n_step"]))


def _untraced(values: Recipe, usual: Recipe, explicit: Recipe) -> Recipe:
    """Nothing then corrects a long sum of rewards, and no block holds the targets still."""
    targets = {name: usual[name] for name in ("tau", "target_period") if name in usual}
    n_step = 1 if "trace" in usual and "n_step" not in explicit else usual.get("n_step", 1)
    return _without(values, ("tau", "target_period")) | targets | {"n_step": n_step}


def _unused(algorithm: Algorithm, task: Task) -> dict[str, str]:
    """The settings that have no effect, each with the case in which it has one."""
    conditions = [*algorithm.conditions(), *_shared_conditions(algorithm, task)][::-1]
    return {name: need for names, used, need in conditions if not used for name in names.split()}


def _shared_conditions(algorithm: Algorithm, task: Task) -> Iterator[Condition]:
    s = algorithm.settings
    yield (
        "replay_size n_step prioritized favor_recent",
        algorithm.source == "replay",
        "with a replay",
    )
    yield "trace favor_recent", not s.prioritized, "without prioritized replay"
    yield "damp_spikes", s.normalize, "with normalize"
    yield "steps_cap", s.eval_every > 0, "with evaluations, which tell whether the run improves"
    yield "patient_steps", s.steps_cap > 0, "with steps_cap"
    yield "center_rewards", s.scale_rewards, "with scale_rewards"
    yield "priority_exponent importance_exponent", s.prioritized, "with prioritized replay"
    yield (
        "decay_steps",
        s.prioritized or s.learning_rate_decay < 1 or algorithm.keeps_centre,
        "with learning_rate_decay, a trace or prioritized replay",
    )
    yield "adam_epsilon", takes_adam_epsilon(s.optimizer), "to Optax's Adam optimisers, by name"
    yield "normalize_images layer_norm_images slim_images", not s.network, "without your network"
    yield "sticky_actions", "sticky_actions" in task.defaults, "to Atari and MinAtar games"
    yield "eval_epsilon", task.spaces.actions.kind == "discrete", "to discrete actions"
    yield "memory_size memory_span", s.memory == "gru", "with memory gru"
    has_parts = bool(task.spaces.choices) and len(task.spaces.choices.sizes) > 1
    yield "joint_actions", has_parts, "to actions with several discrete parts"
    yield "joint_actions", algorithm.can_factor, FACTORING
    yield "env_workers short_start", task.takes_workers, "to environments that step in Python"
    yield from log_conditions(s, task.has_env, task.takes_workers, algorithm.source == "replay")


def _check_actions(kind: type[Algorithm], algo: str, spaces: Spaces) -> None:
    if (takes := kind.learns.takes) and takes != (found := spaces.actions.kind):
        (needed, *_), (_, these, other) = ACTIONS[takes], ACTIONS[found]
        raise UsageError(f"{algo} needs {needed}, and these are {these}. Use {other} or auto.")


def _faults(algorithm: Algorithm, task: Task) -> Iterator[str]:
    s = algorithm.settings
    least_replay = (s.round_length + s.n_step) * s.num_envs
    if algorithm.source == "replay" and s.replay_size < least_replay:
        yield (
            f"replay_size {s.replay_size} doesn't hold one round of steps. Raise it to "
            f"{least_replay}, or lower num_envs or round_steps."
        )
    if (choices := algorithm.spaces.choices) and choices.factored and not algorithm.can_factor:
        yield (
            f"These actions have more than {MOST_JOINT:,} combinations, and {s.algo} needs a value "
            f"for each. Values for each part are open {FACTORING}."
        )
    vectors = sum(leaf.width for leaf in task.spaces.leaves if leaf.kind != "image")
    if s.memory != "gru" and s.memory * (vectors + task.spaces.actions.width) > MAX_INPUTS:
        yield f"memory {s.memory} needs over {MAX_INPUTS:,} network inputs. Lower it, or use gru."
    if 0 < s.steps_cap < s.steps:
        yield f"steps_cap can't be below steps, which is {s.steps:,}."
    if s.env_workers > s.num_envs:
        yield "env_workers can't exceed num_envs."
    if s.baseline and task.has_env and not s.final_episodes:
        yield "A baseline plays the final episodes, so it needs final_episodes above 0."
    if s.stop_score is not None and not s.eval_every:
        yield "stop_score needs eval_every above 0."
    if task.is_instance and (s.num_envs > 1 or s.env_workers > 0 or s.env_kwargs):
        yield (
            "An environment instance is used as it is. For num_envs, env_workers or env_kwargs, "
            "pass a function that makes one."
        )
