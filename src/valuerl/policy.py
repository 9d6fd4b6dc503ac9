"""A trained policy, and its file."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import TypeAdapter

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import find_algorithm
from valuerl.agents.models import Architecture, Choice, Model
from valuerl.arrays import Array, Mask, Observation
from valuerl.errors import UsageError
from valuerl.imports import find_code, find_stored_code, short_name
from valuerl.networks.convolution import has_large_images
from valuerl.networks.pytree import by_name, from_named, misfit, to_named
from valuerl.runtime import start_jax
from valuerl.settings.environment import EnvKwargs, Wrappers
from valuerl.spaces.actions import BoxActions
from valuerl.spaces.described import MASK_KEY
from valuerl.spaces.numbers import Misfit
from valuerl.storage.files import read_arrays, reading, write_arrays
from valuerl.storage.folder import PathLike, RunFolder


@dataclass(frozen=True)
class Conditions:
    """How a policy was trained, as far as its evaluation depends on that."""

    env: str | None = None
    simulator: str = "gymnasium"
    env_kwargs: EnvKwargs = field(default_factory=dict)
    sticky_actions: float | None = None
    gamma: float = 0.99
    clip_rewards: bool = False
    eval_epsilon: float = 0.0
    eval_max_steps: int = 10_000
    wrappers: Wrappers = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)  # Of what `env` was made with.


def _q_values(model: Any, observation: Observation, *action: Array) -> Array:
    return model.q_values(model.inputs(observation), *action)


def _best_action(model: Model, observation: Observation, mask: Mask) -> Array:
    return model.best_action(observation, mask)


def _choose(soft: bool, epsilon: float, model: Model, *arguments: Any) -> Choice:
    return model.choose(*arguments, soft, epsilon)  # type: ignore[call-arg]


_ON_HOST: tuple[Any, ...] = (_best_action, _q_values, _choose)
_COMPILED: tuple[Any, ...] = (
    jax.jit(_best_action),
    jax.jit(_q_values),
    jax.jit(_choose, static_argnums=(0, 1)),
)


class Policy:
    """Stateless. It takes one observation, as the training environment gave it, or a batch."""

    def __init__(self, model: Model, conditions: Conditions, file: Path | None = None) -> None:
        self.conditions, self.file = conditions, file
        self.spaces = model.architecture.spaces
        # A small network answers sooner in NumPy than a call into JAX returns.
        self._compiles = self.spaces.has_images or needs_users_code(model.architecture)
        if self._compiles:
            start_jax(wide=has_large_images(self.spaces))
            self.model, functions = jax.device_put(model), _COMPILED
        else:
            self.model, functions = jax.tree.map(np.array, model), _ON_HOST
        self._best_action, self._q_values, self._choose = functions

    def act(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        deterministic: bool = True,
        rng: np.random.Generator | int | None = None,
    ) -> Any:
        """An action ready for `env.step`.

        Unless `deterministic`, a soft agent samples its policy and any other acts ε-greedily with
        its final ε. `rng`, a generator or a seed, makes that repeatable.
        """
        leaves, single = self._batch(observation)
        if action_mask is None and self.spaces.mask_in_observation:
            action_mask = observation[MASK_KEY]
            if not single and isinstance(action_mask, tuple):  # A batch for each component.
                action_mask = list(zip(*action_mask, strict=True))
        mask = self._mask(action_mask, None if single else len(leaves[0]))
        if deterministic:
            action = self._best_action(self.model, leaves, mask)
        else:
            soft, epsilon = self.model.architecture.soft, self.model.architecture.epsilon
            noise = self.model.draw_noise(np.random.default_rng(rng), len(leaves[0]))
            action = self.choose(leaves, mask, noise, soft, 0.0 if soft else epsilon).action
        actions = self.spaces.actions.to_env(np.asarray(action))
        return self.spaces.actions.unbatch(actions)[0] if single else actions

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray:
        """One value for each action, or for Box actions the value of the given one."""
        leaves, single = self._batch(observation)
        actions, given = self.spaces.actions, []
        if isinstance(actions, BoxActions) != (action is not None):
            raise UsageError("q_values takes an action exactly when the actions are a Box.")
        if isinstance(actions, BoxActions):
            if np.size(action) != len(leaves[0]) * actions.size:
                raise UsageError(f"An action has shape {actions.shape}, not {np.shape(action)}.")
            given.append(actions.from_env(np.asarray(action)))
        q = np.array(self._q_values(self.model, leaves, *given))
        if not given and actions.shape:
            q = q.reshape(len(q), *actions.sizes)  # type: ignore[union-attr]
        return q[0] if single else q

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        """The model's choice for a batch that is already checked and split into leaves."""
        if not self._compiles:
            return self._choose(soft, epsilon, self.model, observation, mask, noise)
        # Evaluation's batch shrinks as its episodes end. Padding it keeps the compilations few.
        size = len(noise)
        rows = np.arange(1 << (size - 1).bit_length()) % size
        padded = jax.tree.map(lambda x: x[rows], (observation, mask, noise))
        return Choice(
            *(np.asarray(x)[:size] for x in self._choose(soft, epsilon, self.model, *padded))
        )

    def save(self, file: PathLike) -> None:
        parts = {"architecture": self.model.architecture, "conditions": self.conditions}
        facts = {name: _adapter(type(x)).dump_python(x, mode="json") for name, x in parts.items()}
        write_arrays(Path(file), to_named(self.model), facts)

    def _batch(self, observation: Any) -> tuple[Observation, bool]:
        leaves = self.spaces.leaves
        try:
            arrays = [leaf.read(observation, may_be_batch=True) for leaf in leaves]
        except Misfit as misfit:
            is_pair = isinstance(observation, tuple) and len(observation) == 2
            has_own_dict = any(leaf.path[:1] == (1,) and leaf.path[1:] for leaf in leaves)
            if is_pair and isinstance(observation[1], dict) and not has_own_dict:
                raise UsageError(
                    "This is the pair (observation, info) that reset returns. Pass only its first "
                    "part: observation, info = env.reset()"
                ) from None
            raise UsageError(f"The {misfit}.") from None
        batch = arrays[0].shape[: arrays[0].ndim - len(leaves[0].shape)]
        for i, (leaf, array) in enumerate(zip(leaves, arrays, strict=True)):
            if array.shape != batch + leaf.shape:
                raise UsageError(
                    f"The {leaf.name} has shape {array.shape}, and needs {batch + leaf.shape}."
                )
            arrays[i] = array if batch else array[None]
            if fault := leaf.fault(arrays[i]):
                raise UsageError(f"The {fault}.")
        return tuple(arrays), not batch

    def _mask(self, mask: Any, batch: int | None) -> Mask:
        actions: Any = self.spaces.actions
        if mask is None:
            if actions.masked:
                raise UsageError(
                    "This policy learned with action masks, and knows nothing of illegal actions. "
                    "Pass action_mask, such as info['action_mask'] or env.action_masks()."
                )
            return None
        if isinstance(actions, BoxActions):
            raise UsageError("action_mask needs discrete actions.")
        if batch and len(mask) != batch:
            raise UsageError("action_mask needs one mask for each observation of the batch.")
        try:
            masks = np.stack([actions.flat_mask(row) for row in (mask if batch else [mask])])
        except Misfit as misfit:
            raise UsageError(f"Bad action_mask: {misfit}.") from None
        if not actions.legal(masks).any(-1).all():
            raise UsageError("action_mask leaves no legal action.")
        return masks


def needs_users_code(architecture: Architecture) -> bool:
    return bool(architecture.network) or ":" in architecture.family


def load(path: PathLike, *, network: Any = None, algo: Any = None) -> Policy:
    """The policy of a run's folder, or of a policy file. Loading runs no code from either.

    So give `network` again if it had one, and `algo` if that has a class of model of its own.
    """
    return _load(path, network, algo, may_import=False)


def opened(policy: Policy | PathLike, network: Any = None, algo: Any = None) -> Policy:
    """For the commands, which import the code that a file names if it is plainly the user's."""
    return policy if isinstance(policy, Policy) else _load(policy, network, algo, may_import=True)


def stored_conditions(file: Path) -> Conditions:
    with reading(file):
        return _adapter(Conditions).validate_python(read_arrays(file)[1]["conditions"])


def _load(path: PathLike, network: Any, algo: Any, may_import: bool) -> Policy:
    file = Path(path).expanduser()
    if not file.is_file():
        folder = RunFolder.open(file)
        folder.record()
        file = folder.policy_file
        if not file.exists() and not folder.result_file.exists():
            raise UsageError(f"{path} has no policy yet. Continue the run with resume.")
    arrays, facts = read_arrays(file)
    home = file.parent if RunFolder(file.parent).record_file.exists() else file

    def needed(reference: str, option: str, given: Any) -> Any:
        if given is None and not may_import:
            raise UsageError(
                f"This policy needs its {option}, {reference}, and loading imports nothing that a "
                f"file names. Give it again: load(..., {option}={short_name(reference)})"
            )
        return given or find_stored_code(reference, home, option, Algorithm)

    with reading(file):
        family, encoder = (facts["architecture"].get(name) for name in ("family", "network"))
        is_own = ":" in family
    if network and not encoder:
        raise UsageError(f"{path} was trained without a network of your own.")
    model_class = find_algorithm(needed(family, "algo", algo) if is_own else family).learns
    network = encoder and find_code(needed(encoder, "network", network), "network")
    with reading(file):
        conditions = _adapter(Conditions).validate_python(facts["conditions"])
        kind = model_class.architecture_class()
        architecture = _adapter(kind).validate_python(facts["architecture"])
    if needs_users_code(architecture):
        start_jax(wide=has_large_images(architecture.spaces))
    blank = model_class.create(architecture, np.random.default_rng(0), network)
    if difference := misfit(arrays, by_name(blank)):
        raise UsageError(f"{file} doesn't fit this network or algorithm: {difference}.")
    return Policy(from_named(blank, arrays), conditions, file)


_adapter: Any = cache(TypeAdapter)
