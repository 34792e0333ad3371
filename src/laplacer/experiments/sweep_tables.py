"""The tables of experiment `fidelity` for large jobs: errors, and how well strategies are ranked."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from laplacer.experiments.entries import group_by
from laplacer.experiments.markup import Table
from laplacer.fidelity.data_files import TEST
from laplacer.fidelity.predictions import STRATEGY_MEMORY, STRATEGY_TIME, Comparison

_ERRORS = ["runs", "mean error", "median error", "median ratio"]
_TIME_NOTE = (
    "Times include the optimizer. An error is the absolute difference as a share of the measured value, and "
    "a ratio is predicted ÷ measured. Among the measured strategies of one job, our first is the one with "
    "the lowest prediction. It and the median one are given by how much slower they were than the fastest, "
    "as the mean over the jobs with several."
)
_MEMORY_NOTE = "We predict allocated memory. The sources give reserved memory, or do not say."


def sweep_tables(comparisons: Sequence[Comparison]) -> list[Table]:
    times, memory = (_by_source(comparisons, quantity) for quantity in (STRATEGY_TIME, STRATEGY_MEMORY))
    time_rows = [
        [source, "no" if own[0].split == TEST else "yes", *error_cells(own), *_ranking(own)]
        for source, own in times
    ]
    header = ["source", "fitted on", *_ERRORS, "jobs", "our first", "the median one"]
    memory_rows = [[source, *error_cells(own)] for source, own in memory]
    return [
        Table(STRATEGY_TIME.capitalize(), _TIME_NOTE, header, time_rows),
        Table(STRATEGY_MEMORY.capitalize(), _MEMORY_NOTE, ["source", *_ERRORS], memory_rows),
    ]


def _by_source(comparisons: Sequence[Comparison], quantity: str) -> Iterable[tuple[str, list[Comparison]]]:
    wanted = (one for one in comparisons if one.quantity == quantity)
    return sorted(group_by(wanted, lambda one: one.source).items())


def error_cells(own: Sequence[Comparison]) -> list[str]:
    """The count, the mean and the median absolute error, and the median of predicted ÷ measured."""
    if not own:
        return ["0", "-", "-", "-"]
    errors = np.array([one.error for one in own])
    sizes = np.abs(errors)
    return [str(len(own)), f"{sizes.mean():.1%}", f"{np.median(sizes):.1%}", f"{1 + np.median(errors):.2f}"]


def _ranking(own: Sequence[Comparison]) -> list[str]:
    """A strategy that was measured several times counts with its fastest run."""
    jobs: dict[tuple[str, str], dict[str, Comparison]] = defaultdict(dict)
    for one in sorted(own, key=lambda one: one.measured):
        job, _, strategy = one.case.partition(": ")
        jobs[one.gpu, job].setdefault(strategy, one)
    losses = []
    for runs in (list(strategies.values()) for strategies in jobs.values() if len(strategies) > 1):
        # Of equal predictions the slowest run counts, so that a tie is never luck.
        first = min(reversed(runs), key=lambda one: one.predicted).measured
        losses.append(np.array([first, np.median([one.measured for one in runs])]) / runs[0].measured - 1)
    return (
        [str(len(losses)), *(f"+{mean:.1%}" for mean in np.mean(losses, axis=0))]
        if losses
        else ["0", "-", "-"]
    )
