"""Fitting a device's model: time every format on synthetic matrices, then solve for its prices."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import least_squares

from laplacer.spmv.layout import Layout
from laplacer.spmv.matrix import Rows
from laplacer.spmv.model import DeviceModel, Prices, Rates, prices_among
from laplacer.spmv.product import SparseOperator
from laplacer.spmv.structure import Structure, cut_by_work, describe
from laplacer.spmv.synthetic import training_matrices

LARGEST = 8_000_000
ROUNDS, REPEATS = 2, 7  # the last-level cache takes several products to settle on a matrix
REGULARIZATION = 0.1  # towards the starting prices. It decides those that the timings leave open


class Sample(NamedTuple):
    """One timed product. `counts` and `traffic` are the mean over its threads."""

    format: int
    counts: NDArray
    traffic: NDArray
    footprint: float
    seconds: float


def fit(device: str, guess: DeviceModel, team: int) -> DeviceModel:
    """`guess` with prices measured on `device`, alone and as one of `team` threads."""
    samples = measure(device, guess, team)
    alone = Rates.of(solve(samples[1], prices_among(guess, 1)))
    together = Rates.of(solve(samples[team], prices_among(guess, team))) if team > 1 else alone
    return guess.model_copy(update={"fitted": True, "alone": alone, "together": together, "team": team})


def measure(device: str, guess: DeviceModel, team: int) -> dict[int, list[Sample]]:
    samples: dict[int, list[Sample]] = {1: [], team: []}
    for matrix in training_matrices(LARGEST):
        rows, x = Rows.of(matrix), np.ones(matrix.shape[1])
        structure = describe(rows, np.unique(cut_by_work(rows, np.ones(team))))
        chunks, whole = len(structure.cuts) - 1, structure.bytes[0, -1]
        moving = 2 * guess.latency + sum(matrix.shape) * x.itemsize * guess.transfer_per_byte
        trials = []
        for threads in samples:
            i, j = ([0], [chunks]) if threads == 1 else (list(range(chunks)), list(range(1, chunks + 1)))
            for format in np.flatnonzero(structure.allowed[i, j].all(0)).tolist():
                operator = _uniform(matrix, structure, list(zip(i, j, strict=True)), format, device)
                counts, traffic = structure.counts[i, j].mean(0), structure.traffic[i, j].mean(0)
                sample = Sample(format, counts, traffic, whole[format] + x.nbytes, 0.0)
                trials.append((threads, partial(operator.dot, x), sample))
        # In rounds, so that one slow spell of the machine does not fall on one format.
        rounds = [[quickest(work) for _, work, _ in trials] for _ in range(ROUNDS)]
        for (threads, _, sample), seconds in zip(trials, np.min(rounds, axis=0), strict=True):
            samples[threads].append(sample._replace(seconds=max(seconds - moving, seconds / 10)))
    return samples


def quickest(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """The least time of several runs: other programs only ever add to it."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def solve(samples: Sequence[Sample], guess: Prices) -> Prices:
    """Least squares on log time over log prices, with a loss that forgives a disturbed timing.

    A larger footprint never makes a byte cheaper, so the unknowns are the rises from one to the next.
    """
    format, counts, traffic, footprint, seconds = map(np.array, zip(*samples, strict=True))
    rises = np.diff(guess.per_byte, prepend=0)
    origin = np.log(np.maximum(np.concatenate(([guess.start], guess.terms.ravel(), rises)), 1e-14))

    def unpack(logs: NDArray) -> Prices:
        start, terms, rises = np.split(np.exp(logs), [1, 1 + guess.terms.size])
        return Prices(float(start[0]), terms.reshape(guess.terms.shape), np.cumsum(rises))

    def residuals(logs: NDArray) -> NDArray:
        prices = unpack(logs)
        kernel = prices.seconds(counts, traffic, footprint[:, None])[np.arange(len(format)), format]
        return np.concatenate((np.log((prices.start + kernel) / seconds), REGULARIZATION * (logs - origin)))

    bounds = (origin - 15, origin + 15)
    return unpack(
        least_squares(residuals, origin, bounds=bounds, loss="soft_l1", f_scale=0.05, max_nfev=60).x
    )


def _uniform(
    matrix: sparse.csr_array, structure: Structure, spans: list[tuple[int, int]], format: int, device: str
) -> SparseOperator:
    """One block a device, all in one format."""
    blocks = tuple(structure.block(i, j, format, index, 0.0) for index, (i, j) in enumerate(spans))
    return SparseOperator(
        matrix, Layout(matrix.shape, (device,) * len(spans), blocks, (0.0,) * len(spans), False)
    )
