"""The ONNX graph of a policy, traced from the code that the policy itself runs."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from valuerl.agents import memory
from valuerl.arrays import Array
from valuerl.imports import import_extra
from valuerl.networks.convolution import has_large_images
from valuerl.policy import Policy
from valuerl.runtime import start_jax
from valuerl.spaces.described import Spaces

OPSET = 21


def input_names(policy: Policy) -> list[str]:
    """One for each array of the observation, such as `observation.arm.0`, and then the rest."""
    spaces = policy.spaces
    names = _names("observation", [leaf.path for leaf in spaces.leaves])
    return names + ["action_mask"] * takes_mask(spaces) + ["state", "reward"] * policy.has_memory


def output_names(policy: Policy) -> list[str]:
    nest = policy.spaces.actions.nest
    names = _names("action", [field.path for field in nest.fields] if nest else [()])
    return [*names, "q_values", *["next_state"] * policy.has_memory]


def _names(root: str, paths: list[tuple[str | int, ...]]) -> list[str]:
    names = [".".join([root, *map(str, path)]) for path in paths]
    if len(set(names)) < len(names):  # Keys that hold dots can collide.
        return [root + "".join(f"[{key!r}]" for key in path) for path in paths]
    return names


def takes_mask(spaces: Spaces) -> bool:
    """Whether the mask is an input of its own."""
    return spaces.actions.masked and not spaces.mask_in_observation


def convert(policy: Policy) -> Any:
    """The policy as an `onnx.ModelProto`."""
    converter, spaces = import_extra("jax2onnx", "onnx"), policy.spaces
    start_jax(wide=has_large_images(spaces))
    inputs = [jax.ShapeDtypeStruct(("batch", *leaf.shape), leaf.dtype) for leaf in spaces.leaves]
    if (mask := spaces.blank_step().mask) is not None and takes_mask(spaces):
        inputs.append(jax.ShapeDtypeStruct(("batch", *mask.shape), mask.dtype))
    if policy.has_memory:
        state = "batch", memory.empty(policy.model, 1).shape[1]
        inputs += (jax.ShapeDtypeStruct(shape, np.float32) for shape in (state, ("batch",)))
    with jax.enable_x64():  # Or JAX would narrow the environment's 64-bit types.
        return converter.to_onnx(
            partial(_answer, jax.device_put(policy.model)),
            inputs,
            model_name="policy",
            opset=OPSET,
            input_names=input_names(policy),
            output_names=output_names(policy),
        )


def _answer(model: Any, *inputs: Shaped[Array, "batch ..."]) -> list[Shaped[Array, "batch ..."]]:
    a, spaces = model.architecture, model.architecture.spaces
    seen = tuple(leaf.stored(x) for leaf, x in zip(spaces.leaves, inputs, strict=False))
    mask = inputs[len(seen)] if takes_mask(spaces) else spaces.observed_mask(seen)
    if a.memory:
        seen = memory.advanced(model, inputs[-2], seen, inputs[-1])
    model, observation = memory.recalled(model, seen)
    actions, best = spaces.actions, model.best_action(observation, mask)
    action = actions.to_env(best)
    if actions.kind == "discrete":
        q = model.q_values(model.inputs(observation)).reshape(-1, *actions.q_shape)
    else:
        q = model.q_values(model.inputs(observation), actions.from_env(action))
    return [*actions.arrays(action), q, *([memory.having_taken(a, seen, best)] if a.memory else [])]
