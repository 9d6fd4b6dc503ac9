"""Every random number of a run, as a function of its seed, a purpose and a position.

No generator lives longer than a round, so a checkpoint has no random state to lose.
"""

from enum import IntEnum
from hashlib import blake2b

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    ACTING = 1
    LEARNING = 2
    TRAINING_EPISODES = 3
    EVALUATION = 4
    SELECTION = 5
    FINAL = 6
    USER_EVALUATION = 7
    DISTURBANCE = 8
    PLAY_OFF = 9
    CONFIRMATION = 10
    RECORDING = 20
    HOLDOUT = 21


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def episode_seed(seed: int, stream: Stream, *position: int) -> int:
    """A seed below 2³¹, as ALE needs: even in training and odd elsewhere, so never shared."""
    digest = blake2b(str([int(n) for n in (seed, stream, *position)]).encode(), digest_size=4)
    return int.from_bytes(digest.digest()) >> 2 << 1 | (stream != Stream.TRAINING_EPISODES)
