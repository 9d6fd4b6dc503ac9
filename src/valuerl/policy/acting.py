"""A trained policy, and the episodes that it plays."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import TypeAdapter

from valuerl.agents import memory
from valuerl.agents.models import Architecture, Choice, Model
from valuerl.arrays import Array, Mask, Observation
from valuerl.errors import UsageError
from valuerl.networks.convolution import has_large_images
from valuerl.networks.pytree import to_named
from valuerl.policy import checks
from valuerl.runtime import start_jax
from valuerl.settings.environment import EnvKwargs, Wrappers
from valuerl.spaces.described import Spaces
from valuerl.storage.files import write_arrays
from valuerl.storage.folder import PathLike

adapter: Any = cache(TypeAdapter)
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


type Seen = Observation | memory.Memory  # A policy with memory acts on that.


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
        leaves, single = checks.as_batch(self.spaces, observation)
        mask = checks.as_mask(
            self.spaces, observation, action_mask, None if single else len(leaves[0])
        )
        return self._answer(self._decide(leaves, len(leaves[0]), mask, deterministic, rng), single)

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray:
        """One value for each discrete action, or else the value of the given action.

        Factored actions have one for each choice of each part, with the other parts at their best.
        """
        if self.has_memory:
            raise UsageError(f"{NEEDS_EPISODE}\n    q = episode.q_values()")
        leaves, single = checks.as_batch(self.spaces, observation)
        return self._values(leaves, len(leaves[0]), single, action)

    def choose(self, seen: Seen, mask: Mask, noise: Array, soft: bool, epsilon: float) -> Choice:
        """The model's choice for a batch that is already checked and split into leaves."""
        return self._padded(partial(self._choose, soft, epsilon), len(noise), seen, mask, noise)

    def remember(self, before: memory.Memory, *step: Any) -> memory.Memory:
        """The memory after a checked batch of observations, their rewards and which are first."""
        return self._padded(self._advanced, len(before), before, *step)

    def save(self, file: PathLike) -> None:
        parts = {"architecture": self.model.architecture, "conditions": self.conditions}
        facts = {name: adapter(type(x)).dump_python(x, mode="json") for name, x in parts.items()}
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
        given = [] if action is None else [checks.as_action(self.spaces, action, size)]
        q = np.array(self._q_values(self.model, seen, *given))
        if not given:
            q = q.reshape(size, *actions.q_shape)
        return q[0] if single else q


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
        seen, single = checks.as_batch(policy.spaces, observation)
        size = len(seen[0])
        mask = checks.as_mask(policy.spaces, observation, action_mask, None if single else size)
        if policy.has_memory:
            seen = policy.remember(self._memory(size), seen, checks.as_rewards(reward, size))
        else:
            seen = tuple(map(np.copy, seen))  # The environment may write into its arrays again.
        action = policy._decide(seen, size, mask, deterministic, rng)
        self._seen, self._single, self._size = seen, single, size
        self._note(action)
        return policy._answer(action, single)

    def took(self, action: Any) -> None:
        """Say that another action was carried out than the one that `act` gave."""
        self._note(checks.as_action(self._policy.spaces, action, self._begun()))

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


def in_spaces(policy: Policy, spaces: Spaces) -> Policy:
    """The same weights, in spaces that differ only in what they track or in their terms."""
    model = replace(policy.model, architecture=replace(policy.model.architecture, spaces=spaces))
    return Policy(model, policy.conditions, policy.file)


def needs_users_code(architecture: Architecture) -> bool:
    return bool(architecture.network) or ":" in architecture.family
