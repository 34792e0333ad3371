"""The annealer's compiled loop.

A round lays windows over part of the order, anneals inside them with incremental scores, and then
simulates the result in full. Every other round instead sorts the order by start time.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.compiled import kernel, routine, step
from laplacer.cost.memory import open_ledger, settle
from laplacer.cost.tables import Index, Tables
from laplacer.cost.timing import Schedule, simulate
from laplacer.search import moves
from laplacer.search.dice import Dice, below, exponential, log_uniform, uniform
from laplacer.search.feeds import Draft, Feeds, reindex
from laplacer.search.moves import Move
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
Layout = tuple[Index, Index]  # an assignment and an order


class Workshop(NamedTuple):
    draft: Draft
    base: Schedule  # of the draft as the round found it
    windows: Windows
    move: Move
    dice: Dice
    saved: Layout  # to go back to if the round is rejected
    best: Layout
    pipelined: bool
    link_work: int  # what a round spends on every link's state, counted as ops simulated


class Climate(NamedTuple):
    temperature: float  # seconds
    price: float  # seconds per byte over capacity; 0 if no plan can overflow


@routine
def propose(tables: Tables, feeds: Feeds, shop: Workshop, window: int) -> None:
    """Fill in `shop.move`, which may come out empty."""
    draft, move, dice, movable = shop.draft, shop.move, shop.dice, shop.windows.movable
    begin, end = np.int64(shop.windows.begin[window]), np.int64(shop.windows.end[window])
    here, roll = begin + below(dice, end - begin), uniform(dice)
    for _ in range(_RIVALS):
        rival = begin + below(dice, end - begin)
        if shop.windows.through[draft.order[rival]] > shop.windows.through[draft.order[here]] * (1 + 1e-9):
            here = rival
    op = draft.order[here]
    moves.begin_move(move)
    if roll < _SHIFT_SHARE or not movable[tables.group_of[op]] or len(tables.capacity) == 1:
        moves.add_shift(tables, draft, move, here, begin, end, dice)
        return
    target, direction = moves.nearby_device(feeds, draft, op, dice), 2 * below(dice, 2) - 1
    if roll > 1 - _RANGE_SHARE * (4 if end - begin == len(draft.order) else 1):
        stop = min(max(here + direction * log_uniform(dice, 2, 2 * (end - begin)), begin), end - 1)
        moves.add_range(tables, draft, move, movable, here, stop, target, uniform(dice) < 0.7)
        return
    moves.add_patch(tables, feeds, draft, move, movable, op, target, dice)
    if uniform(dice) < _SWAP_SHARE:
        other = here + direction * log_uniform(dice, 1, 16)
        while begin <= other < end and abs(other - here) < 64 and draft.device[draft.order[other]] != target:
            other += direction
        if begin <= other < end and draft.device[draft.order[other]] == target:
            source = np.int64(draft.device[op])
            moves.add_patch(tables, feeds, draft, move, movable, draft.order[other], source, dice)


@routine
def switch_booked(tables: Tables, feeds: Feeds, shop: Workshop) -> None:
    """`moves.toggle`, with the ledger kept in step."""
    moves.book_move(tables, shop.draft, shop.move, np.int64(-1))
    moves.toggle(tables, feeds, shop.draft, shop.move)
    moves.book_move(tables, shop.draft, shop.move, np.int64(1))


@routine
def _anneal_windows(
    tables: Tables, feeds: Feeds, shop: Workshop, count: int, excess: float, climate: Climate, tries: int
) -> tuple[int, float]:
    """Metropolis steps; memory is counted only for moves that pass on time.

    Returns the moves scored and the estimated change in cost.
    """
    draft, windows, move, price = shop.draft, shop.windows, shop.move, climate.price
    scored, change = 0, 0.0
    for window in range(count):
        windows.value[window] = resimulate(tables, feeds, draft, shop.base, windows, window)
    for _ in range(tries):
        chosen = below(shop.dice, count)
        propose(tables, feeds, shop, chosen)
        if not move.counts[moves.OPS]:
            continue
        scored, slower = scored + 1, 0.0
        moves.toggle(tables, feeds, draft, move)
        first, last = (0, count) if move.counts[moves.GROUPS] else (chosen, chosen + 1)
        for window in range(first, last):
            windows.trial[window] = resimulate(tables, feeds, draft, shop.base, windows, window)
            slower += windows.trial[window] - windows.value[window]
        allowance = climate.temperature * exponential(shop.dice) + price * excess - slower
        if allowance < 0 or price > 0:
            moves.toggle(tables, feeds, draft, move)
        if allowance < 0:
            continue
        if price > 0:
            switch_booked(tables, feeds, shop)
            new_excess = settle(tables, draft.assignment, draft.order, draft.ledger)
            if price * new_excess > allowance:
                switch_booked(tables, feeds, shop)
                continue
            change, excess = change + price * (new_excess - excess), new_excess
        change += slower
        for window in range(first, last):
            windows.value[window] = windows.trial[window]
    return scored, change


@routine
def _lay_windows(tables: Tables, feeds: Feeds, shop: Workshop) -> int:
    """A short stretch with the rest of its groups; if those are spread out, it alone or the whole order."""
    draft, windows, dice, ops = shop.draft, shop.windows, shop.dice, len(shop.draft.order)
    width = log_uniform(dice, _NARROWEST, max(_WIDEST, ops / 50))
    centre = below(dice, ops + width // 2) - width // 4
    begin, end = max(centre - width // 2, 0), min(centre + width // 2, ops)
    count, whole = 0, uniform(dice) < _WHOLE_SHARE * min(1.0, 5000 / ops)
    if not whole and not shop.pipelined:
        count = cover(tables, draft, windows, begin, end, np.bool_(True))
    if not count:
        if whole or uniform(dice) < 0.5:
            begin, end = 0, ops
        count = cover(tables, draft, windows, begin, end, np.bool_(False))
    mark_movable(tables, feeds, draft, windows)
    record_entries(tables, draft, shop.base, windows, count)
    record_exits(tables, draft, shop.base, windows, count)
    return int(count)


@routine
def score_draft(tables: Tables, feeds: Feeds, shop: Workshop, counts_memory: bool) -> tuple[float, float]:
    """The exact step time and bytes over capacity. Leaves `base` and the ledger ready for a round."""
    draft = shop.draft
    reindex(tables, feeds, draft)
    excess = open_ledger(tables, draft.assignment, draft.order, draft.ledger) if counts_memory else 0.0
    return simulate(tables, draft.assignment, draft.order, shop.base), excess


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
def _copy_layout(target: Layout, source: Layout) -> None:
    copy_into(target[0], source[0])
    copy_into(target[1], source[1])


@kernel
def run_rounds(
    tables: Tables, feeds: Feeds, shop: Workshop, climate: Climate, evaluations: int
) -> tuple[int, tuple[float, float], tuple[float, float]]:
    """Returns the evaluations used, then (excess bytes, step time) of the draft and of `shop.best`."""
    layout, price, ops = (shop.draft.assignment, shop.draft.order), climate.price, len(shop.draft.order)
    step_time, excess = score_draft(tables, feeds, shop, price > 0)
    used, work, record, sorting = 0, 0, (np.inf, np.inf), evaluations > 2
    while used < evaluations and (work < _WORK_PER_CALL or not sorting):
        _copy_layout(shop.saved, layout)
        scored, allowance = 0, 1e-9 * step_time
        if sorting:
            _sort_by_start(shop.draft.order, shop.base)
        else:
            count, span = _lay_windows(tables, feeds, shop), 0
            for window in range(count):
                span += shop.windows.end[window] - shop.windows.begin[window]
            tries = min(_WORK_PER_ROUND * max(ops, 200) // span, 6 * span, evaluations - used - 1)
            scored, change = _anneal_windows(tables, feeds, shop, count, excess, climate, tries)
            allowance += max(change, 0.0) + climate.temperature * exponential(shop.dice)
            work += tries * (span + 50)
        new_time, new_excess = score_draft(tables, feeds, shop, price > 0)
        used, work, sorting = used + scored + 1, work + 10 * ops + 100 + shop.link_work, not sorting
        if (new_excess, new_time) < record:
            record = new_excess, new_time
            _copy_layout(shop.best, layout)
        if new_time - step_time + price * (new_excess - excess) <= allowance:
            step_time, excess = new_time, new_excess
        else:
            _copy_layout(layout, shop.saved)
            score_draft(tables, feeds, shop, price > 0)
    return used, (excess, step_time), record
