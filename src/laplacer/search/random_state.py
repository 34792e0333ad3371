"""Random numbers inside kernels, from a state that each chain owns, so threads cannot mix them up."""

import math

import numpy as np
from numpy.typing import NDArray

from laplacer.jit import kernel, step

RandomState = NDArray[np.uint64]


def new_random_state(rng: np.random.Generator) -> RandomState:
    """Only the first entry is used; the rest keep two threads' states off one cache line."""
    return rng.integers(2**63, size=16, dtype=np.uint64)


@step
def uniform(random: RandomState) -> float:
    """SplitMix64, scaled to [0, 1)."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (random[0] ^ (random[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@step
def below(random: RandomState, limit: int) -> int:
    return int(uniform(random) * limit)


@step
def log_uniform(random: RandomState, low: float, high: float) -> int:
    return int(low * math.exp(uniform(random) * math.log(high / low)))


@kernel
def exponential(random: RandomState) -> float:
    """A kernel of its own, since the annealing loop also runs uncompiled."""
    return -math.log(1 - uniform(random))
