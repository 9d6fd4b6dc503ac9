"""SOAP (Vyas et al.): Adam, in the eigenbases of each matrix's gradient covariances.

On small networks an update costs about a third more than with Adam, and often teaches more.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Float, Int

from valuerl.arrays import Array
from valuerl.networks.products import in_memory, product, transposed_product
from valuerl.networks.pytree import when

MOMENTUM, SQUARES, COVARIANCES = 0.9, 0.99, 0.95  # What each running mean keeps.
WEIGHT_DECAY = 0.01
WARM_UP = 100  # Steps over which the rate rises.
COVARIANCE_PERIOD, EARLY_PERIOD, BASIS_PERIOD = 8, 32, 256
WIDEST = 512  # A longer side of a matrix keeps its axes, since its eigenbasis would cost too much.
Matrix = Float[Array, "rows columns"]


class Basis(NamedTuple):
    covariance: Float[Array, "n n"]
    vectors: Float[Array, "n n"]
    inverse: Float[Array, "n n"]  # Kept, since a CPU multiplies by a transposed matrix slowly.


class Moments(NamedTuple):
    """Of one array's gradient, in its bases."""

    mean: Array
    square: Array
    left: Basis | None
    right: Basis | None


class SoapState(NamedTuple):
    steps: Int[Array, ""]
    moments: list[Moments]


def soap(learning_rate: Float[Array, ""] | float) -> optax.GradientTransformation:
    def init(weights: Any) -> SoapState:
        return SoapState(jnp.zeros((), jnp.int32), [*map(_blank, _matrices(weights))])

    def update(gradient: Any, state: Any, weights: Any = None) -> tuple[Any, SoapState]:
        t, leaves, structure = state.steps + 1, _matrices(gradient), jax.tree.structure(gradient)
        # The bases change before they are read, or XLA would copy them at every step.
        due = t % COVARIANCE_PERIOD == 0
        period = jnp.where(t < BASIS_PERIOD, EARLY_PERIOD, BASIS_PERIOD)
        moments = when(due, lambda each: [*map(_counted, leaves, each)], state.moments)
        moments = when(t % period == 0, lambda each: [*map(_rebased, each)], moments)
        directions, stepped = zip(*map(_adam, leaves, moments), strict=True)
        unbiased = jnp.sqrt(1 - SQUARES**t) / (1 - MOMENTUM**t) * jnp.minimum(1, t / WARM_UP)
        step = jax.tree.map(
            lambda direction, weight: (
                -learning_rate
                * (unbiased * direction.reshape(weight.shape) + WEIGHT_DECAY * weight)
            ),
            jax.tree.unflatten(structure, directions),
            weights,
        )
        return step, SoapState(t, list(stepped))

    return optax.GradientTransformation(init, update)


def _matrices(tree: Any) -> list[Matrix]:
    """A convolution's kernel gets a row for each input of a patch, and a bias is one row."""
    return [x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in jax.tree.leaves(tree)]


def _blank(weight: Matrix) -> Moments:
    def basis(n: int) -> Basis | None:
        return Basis(jnp.zeros((n, n)), jnp.eye(n), jnp.eye(n)) if 1 < n <= WIDEST else None

    left, right = map(basis, weight.shape) if len(weight) > 1 else (None, None)
    return Moments(jnp.zeros_like(weight), jnp.zeros_like(weight), left, right)


def _adam(gradient: Array, m: Moments) -> tuple[Array, Moments]:
    turned = _between(m.left and m.left.inverse, gradient, m.right and m.right.vectors)
    mean = MOMENTUM * m.mean + (1 - MOMENTUM) * turned
    square = SQUARES * m.square + (1 - SQUARES) * turned**2
    direction = mean * jax.lax.rsqrt(square + 1e-16)
    back = _between(m.left and m.left.vectors, direction, m.right and m.right.inverse)
    return back, m._replace(mean=mean, square=square)


def _counted(gradient: Matrix, m: Moments) -> Moments:
    def with_rows(basis: Basis, rows: Matrix) -> Basis:
        return basis._replace(
            covariance=COVARIANCES * basis.covariance + transposed_product(rows, rows)
        )

    return m._replace(
        left=m.left and with_rows(m.left, in_memory(gradient.T)),
        right=m.right and with_rows(m.right, gradient),
    )


def _rebased(m: Moments) -> Moments:
    """New eigenbases, with the moments carried over into them."""

    def renewed(basis: Basis | None) -> tuple[Basis | None, Any]:
        if basis is None:
            return None, None
        shares = in_memory(basis.covariance) / (jnp.trace(basis.covariance) + 1e-30)
        _, vectors = jnp.linalg.eigh(shares + 1e-8 * jnp.eye(len(shares)))
        # LAPACK's order in memory would spread to the whole state, and cost copies at each step.
        vectors, inverse = in_memory(vectors), in_memory(vectors.T)
        return Basis(basis.covariance, vectors, inverse), product(basis.inverse, vectors)

    (left, of_rows), (right, of_columns) = renewed(m.left), renewed(m.right)
    turns = None if left is None else in_memory(of_rows.T), of_columns
    squared = jax.tree.map(jnp.square, turns)
    mean, square = _between(turns[0], m.mean, turns[1]), _between(squared[0], m.square, squared[1])
    return Moments(mean, square, left, right)


def _between(left: Matrix | None, x: Array, right: Matrix | None) -> Array:
    x = x if left is None else product(left, x)
    return x if right is None else product(x, right)
