"""The ONNX graph of a policy, traced from the code that the policy itself runs."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Float, Shaped

from valuerl.arrays import Array
from valuerl.imports import import_extra
from valuerl.networks.convolution import has_large_images
from valuerl.policy import Policy
from valuerl.runtime import start_jax
from valuerl.spaces.actions import BoxActions
from valuerl.spaces.described import Spaces

OPSET = 21
OUTPUTS = ["action", "q_values"]


def input_names(spaces: Spaces) -> list[str]:
    """One for each array of the observation, such as `observation.arm.0`, and then the mask."""
    names = [".".join(["observation", *map(str, leaf.path)]) for leaf in spaces.leaves]
    if len(set(names)) < len(names):  # Keys that hold dots can collide.
        names = [leaf.name for leaf in spaces.leaves]
    return [*names, "action_mask"] if takes_mask(spaces) else names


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
    with jax.enable_x64():  # Or JAX would narrow the environment's 64-bit types.
        return converter.to_onnx(
            partial(_answer, jax.device_put(policy.model)),
            inputs,
            model_name="policy",
            opset=OPSET,
            input_names=input_names(spaces),
            output_names=OUTPUTS,
        )


def _answer(
    model: Any, *inputs: Shaped[Array, "batch ..."]
) -> tuple[Shaped[Array, "batch ..."], Float[Array, "batch ..."]]:
    spaces, actions = model.architecture.spaces, model.architecture.spaces.actions
    observation = tuple(leaf.stored(x) for leaf, x in zip(spaces.leaves, inputs, strict=False))
    mask = inputs[-1] if takes_mask(spaces) else spaces.observed_mask(observation)
    action = actions.to_env(model.best_action(observation, mask))
    if isinstance(actions, BoxActions):
        return action, model.q_values(model.inputs(observation), actions.from_env(action))
    return action, model.q_values(model.inputs(observation)).reshape(-1, *actions.sizes)
