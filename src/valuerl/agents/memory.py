"""What an agent with memory carries through an episode: one float32 vector, of zeros at the start.

It holds the latest steps, the state of each of the model's GRUs, and the action just taken. These
functions run on NumPy's arrays and on JAX's, in training, in a policy and in ONNX.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl.agents.models import Architecture, Model
from valuerl.arrays import Array, Observation
from valuerl.networks.network import Network
from valuerl.spaces.history import History

Memory = Float[Array, "batch size"]


def empty(model: Model, count: int) -> Memory:
    a = model.architecture
    hidden = a.memory_size * len(_recurrent(model))
    return np.zeros((count, _past_size(a) + hidden + 1 + a.step_columns[1]), np.float32)


def advanced(
    model: Model,
    memory: Memory,
    observation: Observation,
    reward: Float[Array, " batch"],
    first: Bool[Array, " batch"] | None = None,
) -> Memory:
    """With one more step. Where that is the `first` of an episode, it is the only one."""
    a, xp = model.architecture, memory.__array_namespace__()
    if first is not None:
        memory = xp.where(first[:, None], 0, memory)
    end, taken = _past_size(a), memory[:, -1 - a.step_columns[1] :]
    reward = (reward.clip(-1, 1) if a.clip_rewards else reward).astype(np.float32)
    seen = zip(observation, a.step_columns[3:], strict=True)
    step = [taken, reward[:, None] * taken[:, :1]]
    step += (x.reshape(-1, width).astype(np.float32) for x, width in seen)
    kept = [memory[:, sum(a.step_columns) : end]] if a.memory != 1 else []
    past = xp.concatenate([*kept, *step], 1)
    if a.memory != "gru":
        return xp.concatenate([past, taken], 1)
    inputs = model.inputs((_history(a, past),))
    hidden = (x.recalling(h, inputs) for x, h in zip(_recurrent(model), _hidden(a, memory)))  # noqa: B905
    return xp.concatenate([past, *hidden, taken], 1)


def having_taken(a: Architecture, memory: Memory, action: Shaped[Array, "batch ..."]) -> Memory:
    columns = action.reshape(-1, a.step_columns[1]).astype(np.float32)
    parts = [memory[:, : -1 - a.step_columns[1]], 1 + 0 * memory[:, :1], columns]
    return memory.__array_namespace__().concatenate(parts, 1)


def recalled[M: Model](model: M, seen: Observation | Memory) -> tuple[M, Observation]:
    """The model and the observation to act by. A model with memory has `seen` its memory."""
    a = model.architecture
    if not a.memory:
        return model, seen
    history = _history(a, seen)
    observation = (*(x[:, -1] for x in history.observation), history)
    if a.memory != "gru":
        return model, observation
    states = iter(_hidden(a, seen))

    def holding(x: Any) -> Any:
        return replace(x, recurrence=next(states)) if _is_network(x) else x

    return jax.tree.map(holding, model, is_leaf=_is_network), observation


def _past_size(a: Architecture) -> int:
    return (2 if a.memory == "gru" else a.memory) * sum(a.step_columns)


def _history(a: Architecture, memory: Memory) -> History:
    width, edges = sum(a.step_columns), np.cumsum([0, *a.step_columns]).tolist()
    steps = memory[:, : _past_size(a)].reshape(-1, n := _past_size(a) // width, width)
    follows, action, reward, *leaves = map(lambda i, j: steps[:, :, i:j], edges, edges[1:])
    observation = tuple(
        x.reshape(-1, n, *leaf.shape).astype(leaf.stored_dtype)
        for leaf, x in zip(a.spaces.leaves, leaves, strict=True)
    )
    return History(observation, action, reward[:, :, 0], follows[:, :, 0])


def _hidden(a: Architecture, memory: Memory) -> list[Float[Array, "batch size"]]:
    starts = range(_past_size(a), memory.shape[1] - 1 - a.step_columns[1], a.memory_size)
    return [memory[:, start : start + a.memory_size] for start in starts]


def _recurrent(model: Model) -> list[Network]:
    networks = filter(_is_network, jax.tree.leaves(model, is_leaf=_is_network))
    return [network for network in networks if network.recurrence]


def _is_network(node: Any) -> bool:
    return isinstance(node, Network)
