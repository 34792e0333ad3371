"""Random numbers inside kernels, from a state that each chain owns, so threads cannot mix them up."""

import math

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.compiled import step

Dice = NDArray[np.uint64]


def new_dice(rng: np.random.Generator) -> Dice:
    """Only the first entry is used; the rest keep two threads' states off one cache line."""
    return rng.integers(2**63, size=16, dtype=np.uint64)


@step
def uniform(dice: Dice) -> float:
    """SplitMix64, scaled to [0, 1)."""
    dice[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (dice[0] ^ (dice[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@step
def below(dice: Dice, limit: int) -> int:
    return int(uniform(dice) * limit)


@step
def log_uniform(dice: Dice, low: float, high: float) -> int:
    return int(low * math.exp(uniform(dice) * math.log(high / low)))


@step
def exponential(dice: Dice) -> float:
    return -math.log(1 - uniform(dice))
