"""A user's Equinox or Flax NNX module, as the first part of a network."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Float

from valuerl.arrays import Array, Observation
from valuerl.errors import UsageError, blaming
from valuerl.imports import short_name
from valuerl.networks.pytree import Fixed, by_name, pytree, static
from valuerl.spaces.portable import in_structure

MakeEncoder = Callable[[gym.Space, Array], Any]


@pytree
class Encoder:
    weights: dict[str, Array]
    constants: Any
    # The module, traced once. A converter to ONNX then meets only JAX's own operations.
    program: Callable[..., list[Array]] = static()
    width: int = static()

    @staticmethod
    def create(
        make: MakeEncoder, space: gym.Space, like: list[Any], rng: np.random.Generator
    ) -> Any:
        """`like` has the shape and dtype of each leaf of one observation."""
        name, key = f"The network {short_name(make)}", jax.random.key(rng.integers(2**31))
        with blaming(f"{name} failed when called as network(observation_space, key)"):
            module, parameters = _in_inference_mode(make(space, key), name)
        found = by_name(module)
        arrays = {path: np.asarray(jnp.asarray(x)) for path, x in found.items() if _is_data(x)}
        for path, x in arrays.items():
            if x.dtype.kind not in "biuf":  # Such as bfloat16, or complex.
                raise UsageError(f"{name} must keep {path} as float32, not as {x.dtype}.")

        def features(arrays: dict[str, Array], *observation: Array) -> Any:
            whole = jax.tree.unflatten(jax.tree.structure(module), (found | arrays).values())
            return whole(in_structure(space, iter(observation)))

        with blaming(f"{name} failed on one observation"):
            program, result = jax.make_jaxpr(features, return_shape=True)(arrays, *like)
        if len(getattr(result, "shape", ())) != 1:
            got = f"shape {result.shape}" if hasattr(result, "shape") else type(result).__name__
            raise UsageError(f"{name} must map one observation to a vector, not to {got}.")
        weights = {n: x for n, x in arrays.items() if n in parameters and _can_learn(x)}
        constants = Fixed({n: x for n, x in arrays.items() if n not in weights})
        return Encoder(weights, constants, jaxpr_as_fun(program), result.shape[0])

    def __call__(self, observation: Observation) -> Float[Array, "batch width"]:
        arrays = jax.tree.leaves(self.weights | self.constants.arrays)
        (features,) = jax.vmap(partial(self.program, *arrays))(*observation)
        return features.astype(jnp.float32)


def _in_inference_mode(module: Any, name: str) -> tuple[Any, set[str]]:
    """It sees one observation and gets no key. Also returns the names of its parameters."""
    equinox, nnx = sys.modules.get("equinox"), sys.modules.get("flax.nnx")
    if equinox and isinstance(module, equinox.Module):
        module = equinox.nn.inference_mode(module)
        return module, set(by_name(module))
    if nnx and isinstance(module, nnx.Module):
        module.eval()
        # Through its graph, so that a layer which it uses twice stays one layer.
        graph, parameters, others = nnx.split(module, nnx.Param, ...)
        whole = _Merging(nnx.merge, graph, parameters, others)
        return whole, set(by_name(parameters, "parameters."))
    raise UsageError(
        f"{name} must return an Equinox or a Flax NNX module, not {type(module).__name__}."
    )


@pytree
class _Merging:
    merge: Callable[..., Any] = static()
    graph: Any = static()
    parameters: Any
    others: Any

    def __call__(self, observation: Any) -> Any:
        return self.merge(self.graph, self.parameters, self.others)(observation)


def _can_learn(array: np.ndarray) -> bool:
    """One with an infinity is a mask or a bound."""
    return array.dtype.kind == "f" and bool(np.isfinite(array).all())


def _is_data(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
