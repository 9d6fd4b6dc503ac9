"""Bringing the files of an earlier format up to date, as they are read."""

import re
from typing import Any

import numpy as np

from valuerl.arrays import Array

Facts = dict[str, Any]


def migrated_arrays(version: int, arrays: dict[str, Array]) -> dict[str, Array]:
    if version < 2:
        # A scaler clipped at 10 deviations, and had no tail.
        for scaler in [n[: -len("gain")] for n in arrays if re.search(r"scalers\.\d+\.gain$", n)]:
            gain = arrays[f"{scaler}gain"]
            arrays[f"{scaler}reach"] = 10 / gain
            arrays[f"{scaler}tail.sharpness"] = np.ones_like(gain)
            for name in ("count", "mean", "deviation", "middle", "height"):
                arrays[f"{scaler}tail.{name}"] = np.zeros_like(gain)
    if version < 3:
        # Adam's moments are now the first link of an Optax chain.
        return {n.replace("agent.optimizer.", "agent.optimizer.0."): x for n, x in arrays.items()}
    return arrays


def migrated_facts(version: int, facts: Facts) -> Facts:
    if version < 3 and facts.get("architecture", {}).get("family") == "q":
        facts["architecture"]["family"] = "dqn"
    return facts


def migrated_record(record: Facts) -> Facts:
    if record["format"] < 3:
        settings = record["settings"]
        settings |= {"builds_on": settings.pop("base"), **settings.pop("rule_settings", {})}
    return record
