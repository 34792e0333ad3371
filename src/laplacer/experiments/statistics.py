"""Means, paired comparisons and their bootstrap intervals.

The graphs are a fixed set, so only seeds are resampled, within each graph. A run with no fitting plan
has no step time to average: it loses every pair that it is in, and each average says what it left out.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from laplacer.experiments.results import Row
from laplacer.problem.arrays import Floats

RESAMPLES = 4000
TIE = 1e-6  # step times this close are equal; curves are stored to eight digits
Pair = tuple[Row, Row]


class Estimate(NamedTuple):
    """A value and its 95% percentile interval, which one seed cannot give."""

    value: float
    interval: tuple[float, float] | None


class Record(NamedTuple):
    wins: int
    ties: int
    losses: int

    @property
    def p_value(self) -> float:
        """Of the exact two-sided sign test."""
        count = self.wins + self.losses
        return min(1.0, 2 * float(bdtr(min(self.wins, self.losses), count, 0.5)))


def _bootstrap(strata: Sequence[Floats], of_means: Callable[[Floats], Floats]) -> Estimate:
    """Each stratum is `(seeds, columns)`. The statistic is averaged over strata."""
    rng = np.random.default_rng(0)
    value = float(np.mean([of_means(stratum.mean(axis=0)) for stratum in strata]))
    if all(len(stratum) == 1 for stratum in strata):
        return Estimate(value, None)
    draws = [one[rng.integers(len(one), size=(RESAMPLES, len(one)))].mean(axis=1) for one in strata]
    low, high = np.percentile(np.mean([of_means(draw) for draw in draws], axis=0), [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))


def mean(values: Sequence[float]) -> Estimate:
    return _bootstrap([np.array(values)[:, None]], lambda means: means[..., 0])


def pair_up(ours: Iterable[Row], theirs: Iterable[Row]) -> list[Pair]:
    """Runs on the same graph and cluster with the same seed. A failed run is in no pair."""
    rivals = {(row.case, row.seed): row for row in theirs if not row.error}
    return [
        (row, rivals[row.case, row.seed]) for row in ours if not row.error and (row.case, row.seed) in rivals
    ]


def reduction(pairs: Iterable[Pair], values: Callable[[Pair], tuple[float, float]]) -> Estimate | None:
    """1 - our mean / their mean on each graph, averaged over the graphs."""
    strata: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for pair in pairs:
        strata.setdefault(pair[0].case, []).append(values(pair))
    arrays = [np.array(stratum) + 1e-300 for stratum in strata.values()]  # 0 against 0 is no change
    return _bootstrap(arrays, lambda means: 1 - means[..., 0] / means[..., 1]) if arrays else None


def quality(row: Row) -> float:
    return row.step_time if row.fits and row.step_time is not None else math.inf


def step_reduction(pairs: Iterable[Pair]) -> Estimate | None:
    """Over the pairs in which both runs fit."""
    fitting = [(ours, theirs) for ours, theirs in pairs if ours.fits and theirs.fits]
    return reduction(fitting, lambda pair: (quality(pair[0]), quality(pair[1])))


def record(pairs: Sequence[Pair]) -> Record:
    wins = sum(quality(ours) * (1 + TIE) < quality(theirs) for ours, theirs in pairs)
    losses = sum(quality(theirs) * (1 + TIE) < quality(ours) for ours, theirs in pairs)
    return Record(wins, len(pairs) - wins - losses, losses)


def time_to_reach(row: Row, step_time: float) -> float | None:
    return next((at for at, best in row.progress if best <= step_time * (1 + TIE)), None)


def race(pair: Pair) -> tuple[float, float]:
    """The seconds that each run took to reach the rival's final step time, or any fit if it had none.

    A run that never got there is charged the longer of the two whole searches, so it saves nothing.
    """
    whole = max(row.search_seconds for row in pair)
    ours, theirs = (time_to_reach(row, quality(pair[1])) for row in pair)
    return whole if ours is None else ours, pair[1].search_seconds if theirs is None else theirs


def race_against_whole_search(pair: Pair) -> tuple[float, float]:
    """The laxer count: the rival is charged for searching on after it had its best plan."""
    return race(pair)[0], pair[1].search_seconds


def reached(pairs: Iterable[Pair]) -> int:
    return sum(time_to_reach(ours, quality(theirs)) is not None for ours, theirs in pairs)


def best_so_far(row: Row, seconds: Floats) -> Floats:
    """The run's best step time at each moment; infinite before its first fit."""
    points = row.progress
    steps = np.array([math.inf, *(time for _, time in points)])
    return steps[np.searchsorted([at for at, _ in points], seconds, side="right")]
