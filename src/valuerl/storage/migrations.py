"""Bringing the arrays of an earlier format up to date, as they are read."""

import re

import numpy as np

from valuerl.arrays import Array


def migrated(version: int, arrays: dict[str, Array]) -> dict[str, Array]:
    if version < 2:
        # A scaler clipped at 10 deviations, and had no tail.
        for scaler in [n[: -len("gain")] for n in arrays if re.search(r"scalers\.\d+\.gain$", n)]:
            gain = arrays[f"{scaler}gain"]
            arrays[f"{scaler}reach"] = 10 / gain
            arrays[f"{scaler}tail.sharpness"] = np.ones_like(gain)
            for name in ("count", "mean", "deviation", "middle", "height"):
                arrays[f"{scaler}tail.{name}"] = np.zeros_like(gain)
    return arrays
