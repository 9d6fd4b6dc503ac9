"""Array types shared by JAX code and NumPy code."""

from typing import Any

from jaxtyping import Bool, Shaped

# A JAX or a NumPy array. Code that takes `xp = x.__array_namespace__()` runs on both: compiled
# in training, and with no dispatch cost when a policy answers a single observation.
Array = Any

# One array for each leaf of the observation space.
type Observation = tuple[Shaped[Array, "..."], ...]

# A flag for each choice of each component of the action, or None if all are legal.
type Mask = Bool[Array, "batch flags"] | None
