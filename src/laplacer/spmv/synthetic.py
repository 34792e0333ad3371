"""The matrices that a device is fitted on. Between them they vary every count in the model."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# Share of the largest size, mean row length, how lengths vary, and how far columns stray from the
# diagonal as a share of the side (None: whole diagonals).
RECIPES = (
    (0.0002, 4, "even", None),
    (0.001, 6, "poisson", 1.0),
    (0.01, 12, "even", None),
    (0.02, 5, "skewed", 1.0),
    (0.04, 30, "poisson", 0.01),
    (0.1, 3, "even", None),
    (0.1, 8, "even", 1.0),
    (0.15, 2, "poisson", 0.001),
    (0.15, 48, "even", None),
    (0.2, 20, "skewed", 1.0),
    (0.25, 6, "even", None),
    (0.25, 4, "skewed", 1.0),
    (0.25, 7, "poisson", 0.0005),
    (0.3, 100, "poisson", 1.0),
    (0.3, 3, "even", 1.0),
    (0.35, 10, "skewed", 0.002),
    (0.35, 2, "poisson", 1.0),
    (0.4, 16, "even", None),
    (0.4, 9, "poisson", 1.0),
    (0.5, 4, "even", None),
    (0.5, 24, "poisson", 0.002),
    (0.5, 3, "skewed", 1.0),
    (0.5, 2, "even", 1.0),
    (0.6, 14, "skewed", 1.0),
    (0.7, 36, "even", None),
    (0.7, 5, "poisson", 0.02),
    (1.0, 10, "even", None),
)


def training_matrices(largest: int) -> Iterator[sparse.csr_array]:
    """Seeded square matrices of up to about `largest` entries.

    They come shuffled, so that a slow spell of the machine is not mistaken for the price of one size.
    """
    rng = np.random.default_rng(0)
    for recipe in rng.permutation(len(RECIPES)):
        share, mean, spread, reach = RECIPES[recipe]
        side = max(int(largest * share / mean), 2 * mean)
        if reach is None:
            yield _whole_diagonals(side, mean, rng)
        else:
            yield _scattered(_lengths(side, mean, spread, rng), reach, rng)


def _lengths(side: int, mean: int, spread: str, rng: np.random.Generator) -> NDArray:
    if spread == "even":
        return np.full(side, mean)
    expected = rng.lognormal(-0.5, 1.0, side) * mean if spread == "skewed" else mean
    return rng.poisson(expected, side)


def _whole_diagonals(side: int, count: int, rng: np.random.Generator) -> sparse.csr_array:
    offsets = np.cumsum(rng.choice([1, 1, 1 + side // (50 * count)], count), dtype=np.int32)
    columns = (np.arange(side, dtype=np.int32)[:, None] + offsets).ravel()
    return _assemble(columns, np.full(side, count), side + int(offsets[-1]))


def _scattered(lengths: NDArray, reach: float, rng: np.random.Generator) -> sparse.csr_array:
    side = len(lengths)
    window = max(int(reach * side), min(side, 64))
    left = np.linspace(0, side - window, side).astype(np.int32)
    columns = np.repeat(left, lengths) + rng.integers(window, size=lengths.sum(), dtype=np.int32)
    matrix = _assemble(columns, lengths, side)
    matrix.sum_duplicates()
    return matrix


def _assemble(columns: NDArray, lengths: NDArray, num_columns: int) -> sparse.csr_array:
    starts = np.insert(np.cumsum(lengths), 0, 0).astype(np.int32)
    return sparse.csr_array((np.ones(len(columns)), columns, starts), (len(lengths), num_columns))
