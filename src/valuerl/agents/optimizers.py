"""Gradient steps, with any Optax optimiser."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import optax
from jaxtyping import Float

from valuerl.agents.soap import soap
from valuerl.arrays import Array
from valuerl.errors import unknown
from valuerl.imports import find_code, home_of
from valuerl.networks.pytree import retrained, trainable
from valuerl.settings.schema import Resolved

MakeOptimizer = Callable[[Any], optax.GradientTransformation]  # From a learning rate.


@dataclass(frozen=True)
class Optimizer:
    make: MakeOptimizer
    max_grad_norm: float

    @staticmethod
    def of(s: Resolved, own: str | MakeOptimizer | None) -> "Optimizer":
        if is_own(s.optimizer):
            return Optimizer(find_code(own or s.optimizer, "optimizer"), s.max_grad_norm)
        if s.optimizer == "soap":
            return Optimizer(soap, s.max_grad_norm)
        if s.optimizer not in (names := _optax_names()):
            raise unknown("optimizer", s.optimizer, ["soap", *names])
        options = {"eps": s.adam_epsilon} if takes_adam_epsilon(s.optimizer) else {}
        return Optimizer(partial(getattr(optax, s.optimizer), **options), s.max_grad_norm)

    def init(self, weights: Any) -> Any:
        """In one compiled call, since each array would otherwise compile one of its own."""
        return jax.jit(self.make(1.0).init)(trainable(weights))

    def descend[T](
        self,
        loss: Callable[[T], tuple[Float[Array, ""], Any]],
        weights: T,
        state: Any,
        learning_rate: Float[Array, ""],
    ) -> tuple[T, Any, Any]:
        """One step. Returns the weights, the optimiser's state, and the loss's second result."""
        old = trainable(weights)
        gradient, more = jax.grad(lambda x: loss(retrained(weights, x)), has_aux=True)(old)
        step, state = self.make(learning_rate).update(self._clipped(gradient), state, old)
        return retrained(weights, optax.apply_updates(old, step)), state, more

    def _clipped(self, gradient: Any) -> Any:
        """Each network alone, so that one member's gradient never scales another's."""
        if not self.max_grad_norm:
            return gradient
        clip = optax.clip_by_global_norm(self.max_grad_norm)
        return jax.tree.map(
            lambda network: clip.update(network, optax.EmptyState())[0],
            gradient,
            is_leaf=lambda node: not isinstance(node, dict | tuple | list | None),
        )


def blended[T](old: T, new: T, share: Float[Array, ""] | float) -> T:
    """A Polyak step: the old weights, moved by this share of the way to the new."""
    return retrained(old, optax.incremental_update(trainable(new), trainable(old), share))


def is_own(optimizer: str) -> bool:
    return ":" in optimizer


def by_optax_name(optimizer: Any) -> Any:
    """One of Optax's own functions is as good as its name, which a stored run can go by."""
    name = getattr(optimizer, "__name__", "")
    return name if name and getattr(optax, name, None) is optimizer else optimizer


def takes_adam_epsilon(optimizer: str) -> bool:
    is_adam = "adam" in optimizer and optimizer in _optax_names()
    return is_adam and "eps" in inspect.signature(getattr(optax, optimizer)).parameters


@cache
def _optax_names() -> list[str]:
    """Optax keeps its optimisers in one module, some of them as partial functions."""
    homes = {name: home_of(getattr(x, "func", x)) for name, x in vars(optax).items()}
    return [name for name, home in homes.items() if home == optax.adam.__module__]
