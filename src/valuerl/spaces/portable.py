"""A Gymnasium observation space as text, so that a stored policy can rebuild a user's encoder."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces


def as_text(space: spaces.Space) -> str:
    return json.dumps(_described(space))


@lru_cache(16)
def from_text(text: str) -> spaces.Space:
    return _rebuilt(*json.loads(text))


def in_structure(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    """An observation as the environment gives it, from its arrays in the order of the leaves."""
    match space:
        case spaces.Dict():
            parts = {key: in_structure(space[key], leaves) for key in sorted(space.keys(), key=str)}
            return {key: parts[key] for key in space}
        case spaces.Tuple():
            return tuple(in_structure(part, leaves) for part in space)
    return next(leaves)


def _described(space: Any) -> list[Any]:
    match space:
        case spaces.Dict():
            return ["Dict", *([key, _described(part)] for key, part in space.items())]
        case spaces.Tuple():
            return ["Tuple", *map(_described, space)]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
        case spaces.MultiBinary():
            return ["MultiBinary", np.array(space.n).tolist()]
    bounds = (x.flat[0] if len(np.unique(x)) == 1 else x for x in (space.low, space.high))
    return ["Box", *(bound.tolist() for bound in bounds), space.shape, str(space.dtype)]


def _rebuilt(kind: str, *parts: Any) -> spaces.Space:
    match kind:
        case "Dict":
            return spaces.Dict([(key, _rebuilt(*part)) for key, part in parts])
        case "Tuple":
            return spaces.Tuple(_rebuilt(*part) for part in parts)
        case "Discrete":
            return spaces.Discrete(parts[0], start=parts[1])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(parts[0], start=parts[1], dtype=parts[2])
        case "MultiBinary":
            return spaces.MultiBinary(*parts)
    low, high, shape, dtype = parts
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
