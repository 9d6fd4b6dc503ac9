"""What an agent with memory sees. It follows the leaves, as the last item of an observation."""

from typing import NamedTuple

from jaxtyping import Float, Int, Shaped

from valuerl.arrays import Array, Observation


class History(NamedTuple):
    """Runs of consecutive steps. Each has an observation, and the action and reward before it."""

    observation: Observation  # Each leaf is [runs, time, ...].
    action: Shaped[Array, "runs time ..."]
    reward: Float[Array, "runs time"]
    follows: Float[Array, "runs time"]  # 0 where an episode begins, and else 1.
    places: Int[Array, " batch"] | None = None  # In runs × time. By default each run's last step.
