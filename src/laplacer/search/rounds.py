"""The annealer's compiled loop.

A round lays windows over part of the order, anneals inside them with incremental scores, and then
simulates the result in full. Every other round instead sorts the order by start time.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.memory import open_ledger, settle
from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import Schedule, simulate
from laplacer.jit import kernel, routine, step
from laplacer.search import moves
from laplacer.search.draft import CrossGroupReads, Draft, reindex
from laplacer.search.moves import Move
from laplacer.search.random_state import RandomState, below, exponential, log_uniform, uniform
from laplacer.search.windows import (
    Windows,
    copy_into,
    cover,
    mark_movable,
    record_entries,
    record_exits,
    resimulate,
)

# On generated graphs, halving or doubling any of these changed step times by less than a new seed did.
_SHIFT_SHARE, _RANGE_SHARE, _SWAP_SHARE = 0.3, 0.05, 0.3  # of moves
_WHOLE_SHARE = 0.15  # of rounds, which take the whole order as their window
_RIVALS = 3  # a move takes the op with the least slack of one more than this many
_NARROWEST, _WIDEST = 32, 256  # positions
_WORK_PER_ROUND = 100  # in full simulations, so that setting a round up costs little

_WORK_PER_CALL = 2_000_000  # ops simulated between returns to Python: some tens of milliseconds
_FARTHEST_SORT = 512
Solution = tuple[Index, Index]  # an assignment and an order


class ChainState(NamedTuple):
    draft: Draft
    base: Schedule  # of the draft as the round found it
    windows: Windows
    move: Move
    random: RandomState
    saved: Solution  # to go back to if the round is rejected
    best: Solution
    pipelined: bool
    link_work: int  # what a round spends on every link's state, counted as ops simulated


class AnnealingSettings(NamedTuple):
    temperature: float  # seconds
    price: float  # seconds per byte over capacity; 0 if no plan can overflow


@routine
def propose(tables: Tables, reads: CrossGroupReads, chain: ChainState, window: int) -> None:
    """Fill in `chain.move`, which may come out empty."""
    draft, move, random, movable = chain.draft, chain.move, chain.random, chain.windows.movable
    begin, end = np.int64(chain.windows.begin[window]), np.int64(chain.windows.end[window])
    here, roll = begin + below(random, end - begin), uniform(random)
    for _ in range(_RIVALS):
        rival = begin + below(random, end - begin)
        if chain.windows.through[draft.order[rival]] > chain.windows.through[draft.order[here]] * (1 + 1e-9):
            here = rival
    op = draft.order[here]
    moves.begin_move(move)
    if roll < _SHIFT_SHARE or not movable[tables.group_of[op]] or len(tables.capacity) == 1:
        moves.add_shift(tables, draft, move, here, begin, end, random)
        return
    target, direction = moves.nearby_device(reads, draft, op, random), 2 * below(random, 2) - 1
    if roll > 1 - _RANGE_SHARE * (4 if end - begin == len(draft.order) else 1):
        stop = min(max(here + direction * log_uniform(random, 2, 2 * (end - begin)), begin), end - 1)
        moves.add_range(tables, draft, move, movable, here, stop, target, uniform(random) < 0.7)
        return
    moves.add_patch(tables, reads, draft, move, movable, op, target, random)
    if uniform(random) < _SWAP_SHARE:
        other = here + direction * log_uniform(random, 1, 16)
        while begin <= other < end and abs(other - here) < 64 and draft.device[draft.order[other]] != target:
            other += direction
        if begin <= other < end and draft.device[draft.order[other]] == target:
            source = np.int64(draft.device[op])
            moves.add_patch(tables, reads, draft, move, movable, draft.order[other], source, random)


@routine
def switch_booked(tables: Tables, reads: CrossGroupReads, chain: ChainState) -> None:
    """`moves.toggle`, with the ledger kept in step."""
    moves.book_move(tables, chain.draft, chain.move, np.int64(-1))
    moves.toggle(tables, reads, chain.draft, chain.move)
    moves.book_move(tables, chain.draft, chain.move, np.int64(1))


@routine
def _anneal_windows(
    tables: Tables,
    reads: CrossGroupReads,
    chain: ChainState,
    count: int,
    excess: float,
    settings: AnnealingSettings,
    tries: int,
) -> tuple[int, float]:
    """Metropolis steps; memory is counted only for moves that pass on time.

    Returns the moves scored and the estimated change in cost.
    """
    draft, windows, move, price = chain.draft, chain.windows, chain.move, settings.price
    scored, change = 0, 0.0
    for window in range(count):
        windows.value[window] = resimulate(tables, reads, draft, chain.base, windows, window)
    for _ in range(tries):
        chosen = below(chain.random, count)
        propose(tables, reads, chain, chosen)
        if not move.counts[moves.OPS]:
            continue
        scored, slower = scored + 1, 0.0
        moves.toggle(tables, reads, draft, move)
        first, last = (0, count) if move.counts[moves.GROUPS] else (chosen, chosen + 1)
        for window in range(first, last):
            windows.trial[window] = resimulate(tables, reads, draft, chain.base, windows, window)
            slower += windows.trial[window] - windows.value[window]
        allowance = settings.temperature * exponential(chain.random) + price * excess - slower
        if allowance < 0 or price > 0:
            moves.toggle(tables, reads, draft, move)
        if allowance < 0:
            continue
        if price > 0:
            switch_booked(tables, reads, chain)
            new_excess = settle(tables, draft.assignment, draft.order, draft.ledger)
            if price * new_excess > allowance:
                switch_booked(tables, reads, chain)
                continue
            change, excess = change + price * (new_excess - excess), new_excess
        change += slower
        for window in range(first, last):
            windows.value[window] = windows.trial[window]
    return scored, change


@routine
def _lay_windows(tables: Tables, reads: CrossGroupReads, chain: ChainState) -> int:
    """A short stretch with the rest of its groups; if those are spread out, it alone or the whole order."""
    draft, windows, random, ops = chain.draft, chain.windows, chain.random, len(chain.draft.order)
    width = log_uniform(random, _NARROWEST, max(_WIDEST, ops / 50))
    centre = below(random, ops + width // 2) - width // 4
    begin, end = max(centre - width // 2, 0), min(centre + width // 2, ops)
    count, whole = 0, uniform(random) < _WHOLE_SHARE * min(1.0, 5000 / ops)
    if not whole and not chain.pipelined:
        count = cover(tables, draft, windows, begin, end, np.bool_(True))
    if not count:
        if whole or uniform(random) < 0.5:
            begin, end = 0, ops
        count = cover(tables, draft, windows, begin, end, np.bool_(False))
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
def _sort_by_start(order: Index, schedule: Schedule) -> None:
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
    while used < evaluations and (work < _WORK_PER_CALL or not sorting):
        _copy_solution(chain.saved, solution)
        scored, allowance = 0, 1e-9 * step_time
        if sorting:
            _sort_by_start(chain.draft.order, chain.base)
        else:
            count, span = _lay_windows(tables, reads, chain), 0
            for window in range(count):
                span += chain.windows.end[window] - chain.windows.begin[window]
            tries = min(_WORK_PER_ROUND * max(ops, 200) // span, 6 * span, evaluations - used - 1)
            scored, change = _anneal_windows(tables, reads, chain, count, excess, settings, tries)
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
