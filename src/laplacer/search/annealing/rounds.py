"""Rounds of annealing under the stream model.

A round lays windows over part of the order, anneals inside them with incremental scores, and then
simulates the result in full. Every other round instead sorts the order by start time.
"""

import numpy as np

from laplacer.cost.ledger import open_ledger
from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import WalkTimes, copy_into, simulate
from laplacer.jit import kernel, routine, step
from laplacer.search.annealing.draft import CrossGroupReads, reindex
from laplacer.search.annealing.loop import Solution
from laplacer.search.annealing.stream_steps import AnnealingSettings, ChainState, anneal_windows
from laplacer.search.annealing.windows import cover, mark_movable, record_entries, record_exits
from laplacer.search.random_state import below, exponential, log_uniform, uniform

# On generated graphs, halving or doubling any of these changed step times by less than a new seed did.
_WHOLE_SHARE = 0.15  # of rounds, which take the whole order as their window
_NARROWEST, _WIDEST = 32, 256  # positions
_WORK_PER_ROUND = 100  # in full simulations, so that setting a round up costs little

_FARTHEST_SORT = 512


@routine
def _lay_windows(tables: Tables, reads: CrossGroupReads, chain: ChainState) -> int:
    """A short stretch with the rest of its groups; if those are spread out, it alone or the whole order."""
    draft, windows, random, ops = chain.draft, chain.windows, chain.random, len(chain.draft.order)
    width = log_uniform(random, _NARROWEST, max(_WIDEST, ops / 50))
    centre = below(random, ops + width // 2) - width // 4
    begin, end = max(centre - width // 2, 0), min(centre + width // 2, ops)
    count, whole = 0, uniform(random) < _WHOLE_SHARE * min(1.0, 5000 / ops)
    if not whole and not chain.pipelined:
        count = cover(tables, draft, windows, begin, end, True)
    if not count:
        if whole or uniform(random) < 0.5:
            begin, end = 0, ops
        count = cover(tables, draft, windows, begin, end, False)
    mark_movable(tables, reads, draft, windows)
    record_entries(tables, draft, chain.base, windows, count)
    record_exits(tables, draft, chain.base, windows, count)
    return int(count)


@routine
def score_draft(
    tables: Tables, reads: CrossGroupReads, chain: ChainState, counts_memory: bool
) -> tuple[float, float]:
    """The exact step time and bytes over capacity. Leaves `base` and the ledger ready for a round."""
    draft = chain.draft
    reindex(tables, reads, draft)
    excess = open_ledger(tables, draft.assignment, draft.order, draft.ledger) if counts_memory else 0.0
    return simulate(tables, draft.assignment, draft.order, chain.base), excess


@step
def _sort_by_start(order: Index, schedule: WalkTimes) -> None:
    """Keeps each device's sequence, and lines the devices up in time so that windows are compact."""
    for here in range(1, len(order)):
        op, hole = order[here], here
        while hole > max(0, here - _FARTHEST_SORT) and schedule.start[order[hole - 1]] > schedule.start[op]:
            order[hole] = order[hole - 1]
            hole -= 1
        order[hole] = op


@step
def _copy_solution(target: Solution, source: Solution) -> None:
    copy_into(target[0], source[0])
    copy_into(target[1], source[1])


@kernel
def run_rounds(
    tables: Tables, reads: CrossGroupReads, chain: ChainState, settings: AnnealingSettings, evaluations: int
) -> tuple[int, tuple[float, float], tuple[float, float]]:
    """Returns the evaluations used, then (excess bytes, step time) of the draft and of `chain.best`."""
    solution, price, ops = (chain.draft.assignment, chain.draft.order), settings.price, len(chain.draft.order)
    step_time, excess = score_draft(tables, reads, chain, price > 0)
    used, work, record, sorting = 0, 0, (np.inf, np.inf), evaluations > 2
    while used < evaluations and (work < settings.work or not sorting):
        _copy_solution(chain.saved, solution)
        scored, allowance = 0, 1e-9 * step_time
        if sorting:
            _sort_by_start(chain.draft.order, chain.base)
        else:
            count, span = _lay_windows(tables, reads, chain), 0
            for window in range(count):
                span += chain.windows.end[window] - chain.windows.begin[window]
            allowed = min(_WORK_PER_ROUND * max(ops, 200), settings.most_work)
            tries = min(allowed // span, 6 * span, evaluations - used - 1)
            scored, change = anneal_windows(tables, reads, chain, count, excess, settings, tries)
            allowance += max(change, 0.0) + settings.temperature * exponential(chain.random)
            work += tries * (span + 50)
        new_time, new_excess = score_draft(tables, reads, chain, price > 0)
        used, work, sorting = used + scored + 1, work + 10 * ops + 100 + chain.link_work, not sorting
        if (new_excess, new_time) < record:
            record = new_excess, new_time
            _copy_solution(chain.best, solution)
        if new_time - step_time + price * (new_excess - excess) <= allowance:
            step_time, excess = new_time, new_excess
        else:
            _copy_solution(solution, chain.saved)
            score_draft(tables, reads, chain, price > 0)
    return used, (excess, step_time), record
