"""A trained policy, and its file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import TypeAdapter

from valuerl.agents import memory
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
from valuerl.spaces.described import MASK_KEY, Spaces
from valuerl.spaces.numbers import Misfit, as_numbers
from valuerl.storage.files import read_arrays, reading, write_arrays
from valuerl.storage.folder import PathLike, RunFolder

NEEDS_EPISODE = """This policy has memory, so it must know where each episode begins:
    episode = policy.start()
    action = episode.act(observation, reward=0)  # The reward that came with this observation."""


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


Seen = Observation | memory.Memory  # A policy with memory acts on that.


def _q_values(model: Any, seen: Seen, *action: Array) -> Array:
    model, observation = memory.recalled(model, seen)
    return model.q_values(model.inputs(observation), *action)


def _best_action(model: Model, seen: Seen, mask: Mask) -> Array:
    model, observation = memory.recalled(model, seen)
    return model.best_action(observation, mask)


def _choose(
    soft: bool, epsilon: float, model: Model, seen: Seen, mask: Mask, noise: Array
) -> Choice:
    model, observation = memory.recalled(model, seen)
    return model.choose(observation, mask, noise, soft, epsilon)


_ON_HOST: tuple[Any, ...] = (_best_action, _q_values, _choose, memory.advanced)
_COMPILED: tuple[Any, ...] = (
    jax.jit(_best_action),
    jax.jit(_q_values),
    jax.jit(_choose, static_argnums=(0, 1)),
    jax.jit(memory.advanced),
)


class Policy:
    """Stateless. It takes one observation, as the training environment gave it, or a batch."""

    def __init__(self, model: Model, conditions: Conditions, file: Path | None = None) -> None:
        self.conditions, self.file = conditions, file
        self.spaces, self.has_memory = model.architecture.spaces, bool(model.architecture.memory)
        # A small network answers sooner in NumPy than a call into JAX returns.
        self._compiles = self.spaces.has_images or needs_users_code(model.architecture)
        if self._compiles:
            start_jax(wide=has_large_images(self.spaces))
            self.model, functions = jax.device_put(model), _COMPILED
        else:
            self.model, functions = jax.tree.map(np.array, model), _ON_HOST
        self._best_action, self._q_values, self._choose, self._advanced = functions

    def start(self) -> "Episode":
        """Begin an episode, with an empty memory."""
        return Episode(self)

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
        if self.has_memory:
            raise UsageError(NEEDS_EPISODE)
        leaves, single = self._batch(observation)
        mask = self._mask(observation, action_mask, None if single else len(leaves[0]))
        return self._answer(self._decide(leaves, len(leaves[0]), mask, deterministic, rng), single)

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray:
        """One value for each discrete action, or else the value of the given action.

        Factored actions have one for each choice of each part, with the other parts at their best.
        """
        if self.has_memory:
            raise UsageError(f"{NEEDS_EPISODE}\n    q = episode.q_values()")
        leaves, single = self._batch(observation)
        return self._values(leaves, len(leaves[0]), single, action)

    def choose(self, seen: Seen, mask: Mask, noise: Array, soft: bool, epsilon: float) -> Choice:
        """The model's choice for a batch that is already checked and split into leaves."""
        return self._padded(partial(self._choose, soft, epsilon), len(noise), seen, mask, noise)

    def remember(self, before: memory.Memory, *step: Any) -> memory.Memory:
        """The memory after a checked batch of observations, their rewards and which are first."""
        return self._padded(self._advanced, len(before), before, *step)

    def save(self, file: PathLike) -> None:
        parts = {"architecture": self.model.architecture, "conditions": self.conditions}
        facts = {name: _adapter(type(x)).dump_python(x, mode="json") for name, x in parts.items()}
        write_arrays(Path(file), to_named(self.model), facts)

    def _padded(self, function: Any, size: int, *batches: Any) -> Any:
        if not self._compiles:
            return function(self.model, *batches)
        # Evaluation's batch shrinks as its episodes end. Padding it keeps the compilations few.
        rows = np.arange(1 << (size - 1).bit_length()) % size
        results = function(self.model, *jax.tree.map(lambda x: x[rows], batches))
        return jax.tree.map(lambda x: np.asarray(x)[:size], results)

    def _decide(self, seen: Seen, size: int, mask: Mask, deterministic: bool, rng: Any) -> Array:
        if deterministic:
            return np.asarray(self._best_action(self.model, seen, mask))
        soft, epsilon = self.model.architecture.soft, self.model.architecture.epsilon
        noise = self.model.draw_noise(np.random.default_rng(rng), size)
        return self.choose(seen, mask, noise, soft, 0.0 if soft else epsilon).action

    def _answer(self, action: np.ndarray, single: bool) -> Any:
        actions = self.spaces.actions
        batch = actions.to_env(action)
        answer = actions.unbatch(batch)[0] if single else actions.structured(batch)
        return self.spaces.terms.answer(answer) if self.spaces.terms else answer

    def _values(self, seen: Seen, size: int, single: bool, action: Any) -> np.ndarray:
        actions: Any = self.spaces.actions
        if (actions.kind == "discrete") != (action is None):
            raise UsageError("q_values takes an action exactly when the actions hold a Box.")
        given = [] if action is None else [self._action(action, size)]
        q = np.array(self._q_values(self.model, seen, *given))
        if not given:
            q = q.reshape(size, *actions.q_shape)
        return q[0] if single else q

    def _action(self, action: Any, size: int) -> np.ndarray:
        try:
            action = self.spaces.terms.action(action) if self.spaces.terms else action
            return self.spaces.actions.from_env(self.spaces.actions.flattened(action, size))
        except Misfit as misfit:
            raise UsageError(f"The {misfit}.") from None

    def _batch(self, observation: Any) -> tuple[Observation, bool]:
        leaves = self.spaces.leaves
        try:
            observation = self.spaces.terms.row(observation) if self.spaces.terms else observation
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

    def _mask(self, observation: Any, mask: Any, batch: int | None) -> Mask:
        actions = self.spaces.choices
        if mask is None and self.spaces.mask_in_observation:
            mask = observation[MASK_KEY]
            if batch and isinstance(mask, tuple):  # A batch for each part.
                mask = [_row_of(mask, i) for i in range(batch)]
        if batch and isinstance(mask, Mapping):
            mask = [_row_of(mask, i) for i in range(batch)]
        if mask is None:
            if self.spaces.actions.masked:
                raise UsageError(
                    "This policy learned with action masks, and knows nothing of illegal actions. "
                    "Pass action_mask, such as info['action_mask'] or env.action_masks()."
                )
            return None
        if actions is None:
            raise UsageError("action_mask needs discrete actions.")
        if batch and len(mask) != batch:
            raise UsageError("action_mask needs one mask for each observation of the batch.")
        try:
            masks = np.stack([actions.flat_mask(row) for row in (mask if batch else [mask])])
        except Misfit as misfit:
            raise UsageError(f"Bad action_mask: {misfit}.") from None
        if not actions.allows_any(masks).all():
            raise UsageError("action_mask leaves no legal action.")
        return masks


def _row_of(masks: Any, row: int) -> Any:
    """Of dicts and tuples that hold a batch for each part."""
    if isinstance(masks, Mapping):
        return {key: _row_of(part, row) for key, part in masks.items()}
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row) for part in masks)
    return None if masks is None else masks[row]


class Episode:
    """A policy in the course of one episode, or of a batch of episodes that began together."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._single, self._size = policy, True, 0
        self._seen: Any = None

    def act(
        self,
        observation: Any,
        reward: Any = 0,
        *,
        action_mask: Any = None,
        deterministic: bool = True,
        rng: np.random.Generator | int | None = None,
    ) -> Any:
        """As `Policy.act`, given the reward that came with this observation."""
        policy = self._policy
        seen, single = policy._batch(observation)
        size = len(seen[0])
        mask = policy._mask(observation, action_mask, None if single else size)
        if policy.has_memory:
            seen = policy.remember(self._memory(size), seen, _rewards(reward, size))
        else:
            seen = tuple(map(np.copy, seen))  # The environment may write into its arrays again.
        action = policy._decide(seen, size, mask, deterministic, rng)
        self._seen, self._single, self._size = seen, single, size
        self._note(action)
        return policy._answer(action, single)

    def took(self, action: Any) -> None:
        """Say that another action was carried out than the one that `act` gave."""
        self._note(self._policy._action(action, self._begun()))

    def q_values(self, action: Any = None) -> np.ndarray:
        """As `Policy.q_values`, for the latest observation."""
        return self._policy._values(self._seen, self._begun(), self._single, action)

    def _memory(self, size: int) -> memory.Memory:
        if self._size not in (0, size):
            raise UsageError(f"These episodes are {self._size}, and the observations are {size}.")
        return self._seen if self._size else memory.empty(self._policy.model, size)

    def _note(self, action: np.ndarray) -> None:
        if self._policy.has_memory:
            self._seen = memory.having_taken(self._policy.model.architecture, self._seen, action)

    def _begun(self) -> int:
        if not self._size:
            raise UsageError("This episode has had no observation yet. Call its act first.")
        return self._size


def _rewards(reward: Any, size: int) -> np.ndarray:
    try:
        rewards = as_numbers(reward, "the reward").astype(float).ravel()
    except Misfit as misfit:
        raise UsageError(f"Bad reward: {misfit}.") from None
    if len(rewards) not in (1, size) or not abs(rewards).max() <= np.finfo(np.float32).max:
        raise UsageError(
            f"The reward must be one finite number for each observation, not {reward}."
        )
    return rewards if len(rewards) == size else rewards.repeat(size)


def in_spaces(policy: Policy, spaces: Spaces) -> Policy:
    """The same weights, in spaces that differ only in what they track or in their terms."""
    model = replace(policy.model, architecture=replace(policy.model.architecture, spaces=spaces))
    return Policy(model, policy.conditions, policy.file)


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
