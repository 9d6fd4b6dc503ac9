"""Tracing a user's code before training, so that a mistake in it gets one clear message."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from valuerl.agents import memory
from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import Losses, State
from valuerl.agents.models import Acted, Model, Valuation
from valuerl.errors import UsageError, blaming
from valuerl.networks.convolution import has_large_images
from valuerl.networks.pytree import by_name, misfit
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Replay
from valuerl.replay.windows import Window
from valuerl.runtime import on_cpu, start_jax
from valuerl.storage.folder import FIGURE_NAME
from valuerl.storage.logs import COLUMNS
from valuerl.training.collection import first_carried, request, unpacked
from valuerl.training.learner import Learner, Updates
from valuerl.training.units import having_seen

TRUSTED = ("adam", "radam", "soap")  # The optimisers of the built-in defaults.
RESERVED = {*COLUMNS["training"].split(), "env", "variant", "seed"}  # Reports add the last three.


def rehearse(learner: Learner) -> tuple[str, ...]:
    """Nothing is computed. Returns the names of the algorithm's own figures."""
    algorithm, s = learner.algorithm, learner.algorithm.settings
    if not any(":" in (name or "") for name in (s.algo, s.network)) and s.optimizer in TRUSTED:
        return ()
    start_jax(wide=has_large_images(algorithm.spaces))
    name, rng = type(algorithm).__name__, np.random.default_rng(0)
    with on_cpu():
        with blaming(f"The optimizer {s.optimizer} can't take a plain gradient step"):
            jax.eval_shape(lambda: _descend_once(algorithm))
        with blaming(f"{name}.init failed"):
            state = algorithm.init(rng)
        _check_state(f"{name}.init", state)
        with blaming(f"{name}.act failed"):
            _rehearse_acting(algorithm, state.model, f"{name}.act")
        with blaming(f"The model of {name} can't serve as a policy"):
            _rehearse_policy(algorithm, state.model, type(state.model).__name__)
            _rehearse_loading(algorithm, state.model, f"{name}.init")
        with blaming(f"{name} failed to learn"):
            horizon = Horizon(np.float32(0), np.float32(0))
            updates = learner.plan(s, range(1), 1, algorithm.noise_size(state.model), horizon, rng)
            figures = jax.eval_shape(lambda *x: _update_once(learner, name, *x), state, updates)
    return tuple(figures)


def _descend_once(algorithm: Algorithm) -> Any:
    weights, optimizer = {"weight": jnp.ones((2, 2))}, algorithm.optimizer
    state = optimizer.init(weights)
    return optimizer.descend(lambda x: (x["weight"].sum(), None), weights, state, jnp.ones(()))


def _check_state(source: str, state: Any) -> None:
    _check_type(source, state, State)
    if jax.tree_util.all_leaves([state.model]):
        raise UsageError(f"Put @pytree above the class {type(state.model).__name__}.")
    for name, leaf in by_name(state).items():
        is_key = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if is_key or not hasattr(leaf, "dtype"):
            hint = "Use now.key for random numbers." if is_key else "Make it one with jnp.asarray."
            raise UsageError(f"In the state from {source}, {name} is no array of numbers. {hint}")


def _blank(model: Model, size: int) -> tuple[Model, Any]:
    """The model and an observation to act by."""
    a = model.architecture
    seen = memory.empty(model, size) if a.memory else a.spaces.blank_step(size).observation
    return memory.recalled(model, jax.tree.map(jnp.asarray, seen))


def _rehearse_acting(algorithm: Algorithm, model: Model, source: str) -> None:
    size, spaces = algorithm.settings.num_envs, algorithm.spaces
    actor, exploration, *_ = request(algorithm, model, 0, 0)
    seen, carried = spaces.blank_step(size), first_carried(algorithm)
    how = unpacked(exploration[0], carried)
    acted = jax.eval_shape(
        lambda x, *rest: algorithm.act(*_blank(x, size), *rest), actor, seen.mask, how
    )
    _check_type(source, acted, Acted)
    _check_action(source, acted.action, spaces.blank_action(size))
    for field in ("entropy", "greedy"):
        _check_shape(f"{source}'s {field}", getattr(acted, field), (size,), optional=True)
    if difference := misfit(by_name(carried, "carried."), by_name(acted.carried, "carried.")):
        raise UsageError(f"{source} must carry on what `carried` began with: {difference}.")


def _rehearse_policy(algorithm: Algorithm, model: Model, name: str) -> None:
    size, spaces = 3, algorithm.spaces
    mask, action = spaces.blank_step(size).mask, spaces.blank_action(size)
    noise = model.draw_noise(np.random.default_rng(0), size)
    is_box = spaces.actions.kind != "discrete"

    def answers(model: Model, mask: Any, action: Any, noise: Any) -> Any:
        model, observation = _blank(model, size)
        q = model.q_values(model.inputs(observation), *([action] if is_box else []))
        choice = model.choose(observation, mask, noise, model.architecture.soft, 0.0)
        return model.best_action(observation, mask), q, choice.action

    best, q, chosen = jax.eval_shape(answers, model, mask, action, noise)
    _check_shape(f"{name}.values", q, (size,) if is_box else (size, spaces.actions.size))
    _check_action(f"{name}.best_action", best, action)
    _check_action(f"{name}.choose", chosen, action)


def _rehearse_loading(algorithm: Algorithm, model: Model, source: str) -> None:
    """Loading creates a model afresh, and puts the stored arrays in it. Nothing else comes back."""
    blank = Algorithm.create_model(algorithm, np.random.default_rng(1))
    other_class = type(model) is not type(blank) and f"it is no {type(blank).__name__}"
    if difference := other_class or misfit(by_name(blank), by_name(model)):
        raise UsageError(
            f"The model from {source} could not be loaded again: {difference}. Make its networks "
            "in `create_networks` of the class that `learns` names."
        )
    if not model.architecture.network:
        return

    @jax.make_jaxpr
    def act(model: Model) -> Any:
        model, observation = _blank(model, 1)
        return model.best_action(observation, algorithm.spaces.blank_step(1).mask)

    pairs = zip(act(model).consts, act(blank).consts, strict=True)
    if any((jnp.asarray(a) != jnp.asarray(b)).any() for a, b in pairs):
        raise UsageError(
            "The network uses random numbers that would not be stored with it. Keep them as "
            "arrays in fields of its module, not as a key or in a closure."
        )


def _update_once(learner: Learner, name: str, state: State, updates: Updates) -> dict[str, Any]:
    algorithm, ring, size = learner.algorithm, learner.ring, learner.algorithm.settings.batch_size
    replay: Replay = ring.empty()
    rows = jax.tree.map(jnp.asarray, ring.blank_rows(1, ring.num_envs))
    before = having_seen(algorithm, state, rows, updates.horizon, jnp.array(False))
    now, slots = updates.at(0), jnp.zeros(size, int)
    window = Window.of(ring, replay, slots, learner.source.window_length)
    _check_shape(f"{name}.rewards", algorithm.rewards(before, window), window.reward.shape)
    if learner.takes_lessons:
        of_block = now._replace(noise=now.noise[None])
        window, _ = learner.source.deal(replay, updates.bits[:1])
        target = algorithm.returns(before, window, of_block)
        _check_type(f"{name}.returns", target, Valuation)
        _check_shape(f"{name}.returns", target.centred, window.reward.shape)
        batch = learner.lesson(
            replay, learner.deal(before, replay, updates.bits[:1], of_block)[1], 0
        )
    else:
        batch = learner.batch(before, replay, slots[:: learner.run], jnp.ones(size)[:: learner.run])
    if type(algorithm).update is Algorithm.update:
        _check_losses(f"{name}.loss", algorithm.loss(before, batch, now), size)
    result = algorithm.update(before, batch, now)
    if type(result) is not tuple or len(result) != 2:
        raise UsageError(f"{name}.update must return the new State and the Losses.")
    after, losses = result
    _check_state(f"{name}.update", after)
    if difference := misfit(by_name(state), by_name(after)):
        raise UsageError(f"{name}.update must keep the state's form, but {difference}.")
    _check_losses(f"{name}.update", losses, size)
    return losses.figures


def _check_losses(source: str, losses: Any, size: int) -> None:
    """An array of another shape would broadcast into a wrong loss."""
    _check_type(source, losses, Losses)
    for field in ("td", "q", "errors", "other"):
        value = getattr(losses, field)
        if field != "other" or jnp.ndim(value):
            _check_shape(f"{source}'s {field}", value, (size,), optional=field == "errors")
    for name, figure in losses.figures.items():
        if name in RESERVED or not re.fullmatch(FIGURE_NAME, str(name)):
            raise UsageError(
                f"{source}'s figure {name!r} needs a name of letters, digits and _ that is not "
                "yet a column of the log."
            )
        _check_shape(f"{source}'s figure {name!r}", figure, ())


def _check_type(source: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{source} must return {kind.__name__}, not {type(value).__name__}.")


def _check_action(source: str, action: Any, like: np.ndarray) -> None:
    _check_shape(f"{source}'s action", action, like.shape)
    if like.dtype.kind == "i" and action.dtype.kind not in "iu":
        raise UsageError(f"{source}'s action must be a whole number, not {action.dtype}.")


def _check_shape(what: str, value: Any, shape: tuple[int, ...], optional: bool = False) -> None:
    found = None if value is None else getattr(value, "shape", ())
    if found != shape and not (optional and value is None):
        raise UsageError(f"{what} must have shape {shape}, not {found}.")
