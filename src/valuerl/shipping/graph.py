"""The ONNX graph of a policy, traced from the code that the policy itself runs."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Float, Shaped

from valuerl.arrays import Array
from valuerl.imports import import_extra
from valuerl.runs.device import has_large_images
from valuerl.runs.policy import Policy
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
    return [*names, "action_mask"] if spaces.actions.masked else names


def convert(policy: Policy) -> Any:
    """The policy as an `onnx.ModelProto`."""
    converter, spaces = import_extra("jax2onnx", "onnx"), policy.spaces
    start_jax(wide=has_large_images(spaces))
    inputs = [jax.ShapeDtypeStruct(("batch", *leaf.shape), leaf.dtype) for leaf in spaces.leaves]
    if (mask := spaces.blank_step().mask) is not None:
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
    leaves, actions = model.architecture.spaces.leaves, model.architecture.spaces.actions
    observation = tuple(
        x.astype(leaf.stored_dtype) for leaf, x in zip(leaves, inputs, strict=False)
    )
    action = actions.to_env(model.best_action(observation, inputs[-1] if actions.masked else None))
    if isinstance(actions, BoxActions):
        return action, model.q_values(model.inputs(observation), actions.from_env(action))
    return action, model.q_values(model.inputs(observation)).reshape(-1, *actions.sizes)
