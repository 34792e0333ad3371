"""A bound for graphs too large to solve whole: the sum of the optima of stretches of the critical path."""

import numpy as np

from laplacer.cost.critical_path import CriticalPath
from laplacer.search.exact.stream import StreamProgram
from laplacer.search.tracker import Search

MOST_OPS, _FEWEST_OPS = 80, 10  # in one stretch


def bound_by_stretches(search: Search, horizon: float) -> None:
    """From one milestone's end to a later one's, the ops that must run between them take their optimum."""
    evaluator = search.evaluator
    critical = CriticalPath.of(evaluator.graph, evaluator.tables)
    finish = np.concatenate(
        [[0.0], np.cumsum(critical.fastest[critical.path]), [critical.fastest[critical.path].sum()]]
    )
    stretches = []
    for first, last in _cuts(critical):
        inside = (critical.after >= first) & (critical.before <= last)
        plain = finish[last] - finish[first]
        if inside.sum() > inside[critical.path].sum():
            stretches.append((np.flatnonzero(inside).tolist(), first, plain))
    total = float(finish[-1])
    # Small ones go first: they leave time for the others.
    for done, (ops, first, plain) in enumerate(sorted(stretches, key=lambda stretch: len(stretch[0]))):
        if search.exhausted:
            break
        with search.share(1 / (len(stretches) - done)):
            program = StreamProgram(evaluator, horizon, ops, int(critical.path[first - 1]) if first else None)
            total += max(0.0, program.solve(search).bound - plain)
        search.proved_bound = max(search.proved_bound, total)


def _cuts(critical: CriticalPath) -> list[tuple[int, int]]:
    """Cut at the milestones that the least work bypasses, for the work that a stretch keeps.

    An op that bypasses a cut is in no stretch. Ops that no milestone waits for are not held against one.
    """
    end, first, cuts = len(critical.path) + 1, 0, []
    while first < end:
        ahead = critical.after >= first
        after, before, work = critical.after[ahead], critical.before[ahead], critical.fastest[ahead]
        count, kept = (np.cumsum(np.bincount(before, weights, end + 1)) for weights in (None, work))
        bypasses = work * (after < before) * (before < end)
        lost = np.cumsum(np.bincount(after + 1, bypasses, end + 2) - np.bincount(before, bypasses, end + 2))
        reach = range(first + 1, min(end, first + MOST_OPS) + 1)
        options = [last for last in reach if count[last] <= MOST_OPS] or [first + 1]
        worthwhile = [last for last in options if kept[last] and count[last] >= _FEWEST_OPS]
        scores = {last: round(lost[last] / kept[last], 6) for last in worthwhile}
        last = min(scores, key=scores.__getitem__, default=options[-1])
        cuts.append((first, last))
        first = last
    return cuts
