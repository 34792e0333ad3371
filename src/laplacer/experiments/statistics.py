"""Means, paired comparisons and their bootstrap intervals.

The problem is the unit of every comparison: more seeds sharpen the figure of one problem, and are no
further evidence about others. A run with no fitting plan has no step time to average, so it counts against
its method first, and each average says what it left out.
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
    """A value and its 95% percentile interval, which one run cannot give."""

    value: float
    interval: tuple[float, float] | None


class WinTieLoss(NamedTuple):
    """On how many problems one method beats another, ties with it, and loses to it."""

    wins: int
    ties: int
    losses: int

    @property
    def p_value(self) -> float:
        """The p-value of the exact two-sided sign test."""
        count = self.wins + self.losses
        return min(1.0, 2 * float(bdtr(min(self.wins, self.losses), count, 0.5)))


def _bootstrap(strata: Sequence[Floats], of_means: Callable[[Floats], Floats]) -> Estimate:
    """Each stratum is `(seeds, columns)`. The statistic is averaged over strata.

    The interval resamples the strata, and then the seeds within each one that was drawn.
    """
    rng = np.random.default_rng(0)
    value = float(np.mean([of_means(stratum.mean(axis=0)) for stratum in strata]))
    if len(strata) == len(strata[0]) == 1:
        return Estimate(value, None)
    draws = [one[rng.integers(len(one), size=(RESAMPLES, len(one)))].mean(axis=1) for one in strata]
    within = np.array([of_means(draw) for draw in draws])  # (strata, resamples)
    shape = RESAMPLES, len(strata)
    drawn = within[rng.integers(len(strata), size=shape), rng.integers(RESAMPLES, size=shape)]
    low, high = np.percentile(drawn.mean(axis=1), [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))


def mean(values: Sequence[float]) -> Estimate:
    return _bootstrap([np.array(values)[:, None]], lambda means: means[..., 0])


def pair_up(ours: Iterable[Row], theirs: Iterable[Row]) -> list[Pair]:
    """Runs on the same graph and cluster with the same seed. A failed run is in no pair."""
    rivals = {(row.case, row.seed): row for row in theirs if not row.error}
    return [
        (row, rivals[row.case, row.seed]) for row in ours if not row.error and (row.case, row.seed) in rivals
    ]


def by_problem(pairs: Iterable[Pair]) -> list[list[Pair]]:
    problems: dict[tuple[str, str], list[Pair]] = {}
    for pair in pairs:
        problems.setdefault(pair[0].case, []).append(pair)
    return list(problems.values())


def reduction(pairs: Iterable[Pair], values: Callable[[Pair], tuple[float, float]]) -> Estimate | None:
    """1 - our mean / their mean on each problem, averaged over the problems."""
    # The offset makes 0 against 0 no change.
    arrays = [np.array([values(pair) for pair in own]) + 1e-300 for own in by_problem(pairs)]
    return _bootstrap(arrays, lambda means: 1 - means[..., 0] / means[..., 1]) if arrays else None


def quality(row: Row) -> float:
    """The step time, or infinity for a run that found no plan that fits."""
    return row.step_time if row.fits and row.step_time is not None else math.inf


def step_reduction(pairs: Iterable[Pair]) -> Estimate | None:
    """The share of step time saved, over the pairs in which both runs fit."""
    fitting = [(ours, theirs) for ours, theirs in pairs if ours.fits and theirs.fits]
    return reduction(fitting, lambda pair: (quality(pair[0]), quality(pair[1])))


def rank_key(runs: Sequence[Row]) -> tuple[float, float]:
    """Orders methods on one problem: by their share of runs with no fit, then by mean step time."""
    times = [quality(row) for row in runs if row.fits]
    return 1 - len(times) / len(runs), float(np.mean(times)) if times else math.inf


def _beats(ours: Sequence[Row], theirs: Sequence[Row]) -> bool:
    misses, time = rank_key(ours)
    return (misses, time * (1 + TIE)) < rank_key(theirs)


def win_tie_loss(pairs: Sequence[Pair]) -> WinTieLoss:
    sides = [tuple(zip(*own, strict=True)) for own in by_problem(pairs)]
    wins = sum(_beats(ours, theirs) for ours, theirs in sides)
    losses = sum(_beats(theirs, ours) for ours, theirs in sides)
    return WinTieLoss(wins, len(sides) - wins - losses, losses)


def unconverged(runs: Iterable[Row]) -> int:
    return sum(row.converged is False for row in runs)


def time_to_reach(row: Row, step_time: float) -> float | None:
    return next((at for at, best in row.progress if best <= step_time * (1 + TIE)), None)


def times_to_match(pair: Pair) -> tuple[float, float]:
    """The seconds that each run took to reach the rival's final step time, or any fit if it had none.

    A run that never got there is charged the longer of the two whole searches, so it saves nothing.
    """
    whole = max(row.search_seconds for row in pair)
    ours, theirs = (time_to_reach(row, quality(pair[1])) for row in pair)
    return whole if ours is None else ours, pair[1].search_seconds if theirs is None else theirs


def times_against_whole_search(pair: Pair) -> tuple[float, float]:
    """As `times_to_match`, but the rival is charged its whole search, even after it had its best plan."""
    return times_to_match(pair)[0], pair[1].search_seconds


def reached(pairs: Iterable[Pair]) -> int:
    return sum(time_to_reach(ours, quality(theirs)) is not None for ours, theirs in pairs)


def improvements(row: Row, in_evaluations: bool = False) -> list[tuple[float, float]]:
    """When the run improved, in seconds or in evaluations, and to what step time."""
    if not in_evaluations or not row.fits:
        return row.progress
    counts = [count for _, count, _ in row.curve] or [row.evaluations]
    return [(count, time) for count, (_, time) in zip(counts, row.progress, strict=True)]


def best_so_far(row: Row, moments: Floats, in_evaluations: bool = False) -> Floats:
    """The run's best step time at each moment; infinite before its first fit."""
    points = improvements(row, in_evaluations)
    steps = np.array([math.inf, *(time for _, time in points)])
    return steps[np.searchsorted([at for at, _ in points], moments, side="right")]
