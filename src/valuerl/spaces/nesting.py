"""From an observation's leaves back to the form that a policy takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from valuerl.spaces.observations import Leaf


def nested(leaves: tuple[Leaf, ...], arrays: Sequence[np.ndarray]) -> Any:
    """The arrays as one observation. A dict with whole keys stands in for a tuple."""
    root: dict[Any, Any] = {}
    for leaf, array in zip(leaves, arrays, strict=True):
        node = root
        *parents, last = "observation", *leaf.path
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = array
    return root["observation"]
