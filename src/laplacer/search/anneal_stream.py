"""Simulated annealing of devices and order under the stream model.

A round lays windows over part of the order, anneals inside them with incremental scores, and then
simulates the result in full. Each thread runs a chain; now and then all continue from the best.
"""

import math
import os
from typing import NamedTuple

import numpy as np

from laplacer.cost.compiled import in_threads, kernel, num_threads, routine, step
from laplacer.cost.memory import open_ledger, settle
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.timing import Schedule, new_schedule, simulate
from laplacer.search import moves
from laplacer.search.board import mean_op_seconds
from laplacer.search.dice import Dice, below, exponential, log_uniform, new_dice, uniform
from laplacer.search.feeds import Draft, Feeds, build_feeds, new_draft, reindex
from laplacer.search.moves import Move
from laplacer.search.tracker import Candidate, Search
from laplacer.search.windows import (
    MAX_WINDOWS,
    Windows,
    copy_into,
    cover,
    mark_movable,
    new_windows,
    record_entries,
    record_exits,
    resimulate,
)

K = dict(hot=0.3, cold=0.01, whole=0.15, wlo=24, whi=160, work=100, shift=0.35, swap=0.3, rng=0.04, meet=12)
K.update(eval(os.environ.get("K", "{}")))
_WORK_PER_CALL = 3_000_000  # ops simulated between returns to Python: some tens of milliseconds


class Workshop(NamedTuple):
    draft: Draft
    base: Schedule  # of the draft as the round found it
    windows: Windows
    move: Move
    dice: Dice


class Weights(NamedTuple):
    temperature: float
    seconds_per_byte: float  # the price of memory overflow; 0 if no plan can overflow
    whole: float
    wlo: float
    whi: float
    work: float
    shift: float
    swap: float
    rng: float


@routine
def _propose(tables: Tables, feeds: Feeds, shop: Workshop, window: int, weights: Weights) -> None:
    draft, move, dice, movable = shop.draft, shop.move, shop.dice, shop.windows.movable
    begin, end = np.int64(shop.windows.begin[window]), np.int64(shop.windows.end[window])
    here, roll = begin + below(dice, end - begin), uniform(dice)
    op = draft.order[here]
    moves.begin_move(move)
    if roll < weights.shift or not movable[tables.group_of[op]] or len(tables.capacity) == 1:
        moves.add_shift(tables, draft, move, here, begin, end, dice)
        return
    target, direction = moves.nearby_device(feeds, draft, op, dice), 2 * below(dice, 2) - 1
    if roll > 1 - weights.rng * (4 if end - begin == len(draft.order) else 1):
        stop = min(max(here + direction * log_uniform(dice, 2, 2 * (end - begin)), begin), end - 1)
        moves.add_range(tables, draft, move, movable, here, stop, target, uniform(dice) < 0.7)
        return
    moves.add_patch(tables, feeds, draft, move, movable, op, target, dice)
    if uniform(dice) < weights.swap:
        other = here + direction * log_uniform(dice, 1, 16)
        while begin <= other < end and abs(other - here) < 64 and draft.device[draft.order[other]] != target:
            other += direction
        if begin <= other < end and draft.device[draft.order[other]] == target:
            moves.add_patch(
                tables, feeds, draft, move, movable, draft.order[other], np.int64(draft.device[op]), dice
            )


@step
def _switch_booked(tables: Tables, feeds: Feeds, shop: Workshop) -> None:
    moves.book_move(tables, shop.draft, shop.move, np.int64(-1))
    moves.toggle(tables, feeds, shop.draft, shop.move)
    moves.book_move(tables, shop.draft, shop.move, np.int64(1))


@routine
def _anneal_windows(
    tables: Tables,
    feeds: Feeds,
    shop: Workshop,
    count: int,
    step_time: float,
    excess: float,
    weights: Weights,
    tries: int,
) -> tuple[int, float]:
    """Metropolis steps. Memory is counted only for moves that pass on time.

    Returns the moves scored and the estimated change in cost.
    """
    draft, windows, move, price = shop.draft, shop.windows, shop.move, weights.seconds_per_byte
    scored, change = 0, 0.0
    for window in range(count):
        windows.value[window] = resimulate(tables, feeds, draft, shop.base, windows, window)
    for _ in range(tries):
        chosen = below(shop.dice, count)
        _propose(tables, feeds, shop, chosen, weights)
        if not move.counts[moves.OPS]:
            continue
        scored += 1
        moves.toggle(tables, feeds, draft, move)
        first, last, slower = (0, count, 0.0) if move.counts[moves.GROUPS] else (chosen, chosen + 1, 0.0)
        for window in range(first, last):
            windows.trial[window] = resimulate(tables, feeds, draft, shop.base, windows, window)
            slower += windows.trial[window] - windows.value[window]
        allowance = weights.temperature * exponential(shop.dice) + price * excess - slower
        if allowance < 0 or price > 0:
            moves.toggle(tables, feeds, draft, move)
        if allowance < 0:
            continue
        if price > 0:
            _switch_booked(tables, feeds, shop)
            new_excess = settle(tables, draft.assignment, draft.order, draft.ledger)
            if price * new_excess > allowance:
                _switch_booked(tables, feeds, shop)
                continue
            change, excess = change + price * (new_excess - excess), new_excess
        change += slower
        for window in range(first, last):
            windows.value[window] = windows.trial[window]
    return scored, change


@routine
def _lay_windows(tables: Tables, feeds: Feeds, shop: Workshop, pipelined: bool, weights: Weights) -> int:
    """Mostly a short stretch with the rest of its groups; the whole order where groups are spread out."""
    draft, windows, dice, ops = shop.draft, shop.windows, shop.dice, len(shop.draft.order)
    width = log_uniform(dice, weights.wlo, max(weights.whi, ops / 50))
    centre = below(dice, ops + width // 2) - width // 4
    begin, end = max(centre - width // 2, 0), min(centre + width // 2, ops)
    count, whole = 0, uniform(dice) < weights.whole * min(1.0, 5000 / ops)
    if not whole and not pipelined:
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
def _score(tables: Tables, feeds: Feeds, shop: Workshop, counts_memory: bool) -> tuple[float, float]:
    draft = shop.draft
    reindex(tables, feeds, draft)
    excess = open_ledger(tables, draft.assignment, draft.order, draft.ledger) if counts_memory else 0.0
    return simulate(tables, draft.assignment, draft.order, shop.base), excess


@step
def _sort_by_start(order: Index, schedule: Schedule) -> None:
    """Keeps each device's sequence, and lines the devices up in time so that windows are compact."""
    for here in range(1, len(order)):
        op, hole = order[here], here
        while hole > max(0, here - 512) and schedule.start[order[hole - 1]] > schedule.start[op]:
            order[hole] = order[hole - 1]
            hole -= 1
        order[hole] = op


@step
def _keep(source: tuple[Index, Index], target: tuple[Index, Index]) -> None:
    copy_into(target[0], source[0])
    copy_into(target[1], source[1])


@kernel
def _run_rounds(
    tables: Tables,
    feeds: Feeds,
    shop: Workshop,
    saved: tuple[Index, Index],
    best: tuple[Index, Index],
    pipelined: bool,
    weights: Weights,
    evaluations: int,
) -> tuple[int, float, float, float, float]:
    """Returns the evaluations used, the draft's step time and excess bytes, and those of the best plan."""
    plan, price, ops = (
        (shop.draft.assignment, shop.draft.order),
        weights.seconds_per_byte,
        len(shop.draft.order),
    )
    step_time, excess = _score(tables, feeds, shop, price > 0)
    used, work, record, needs_sorting = 0, 0, (np.inf, np.inf), True
    while work < _WORK_PER_CALL and used < evaluations:
        _keep(plan, saved)
        scored, allowance = 0, 1e-9 * step_time
        if needs_sorting:
            _sort_by_start(shop.draft.order, shop.base)
        else:
            count, span = _lay_windows(tables, feeds, shop, pipelined, weights), 0
            for window in range(count):
                span += shop.windows.end[window] - shop.windows.begin[window]
            tries = min(int(weights.work * max(ops, 200)) // span, 6 * span, evaluations - used - 1)
            scored, change = _anneal_windows(tables, feeds, shop, count, step_time, excess, weights, tries)
            allowance += max(change, 0.0) + weights.temperature * exponential(shop.dice)
            work += tries * (span + 50)
        new_time, new_excess = _score(tables, feeds, shop, price > 0)
        used, work = used + scored + 1, work + 10 * ops + 100
        if (new_excess, new_time) < record:
            record = new_excess, new_time
            _keep(plan, best)
        if new_time - step_time + price * (new_excess - excess) <= allowance:
            step_time, excess, needs_sorting = new_time, new_excess, not needs_sorting
        else:
            _keep(saved, plan)
            _score(tables, feeds, shop, price > 0)
            needs_sorting = False
    return used, step_time, excess, record[1], record[0]


class _Chain:
    def __init__(self, search: Search, feeds: Feeds, start: Candidate) -> None:
        self.model, self.feeds, tables = search.model, feeds, search.model.tables
        draft = new_draft(tables, feeds, start.assignment, start.order)
        self.shop = Workshop(
            draft, new_schedule(tables), new_windows(tables), moves.new_move(tables), new_dice(search.rng)
        )
        self.saved, self.best = ((index(start.assignment), index(start.order)) for _ in range(2))
        self.step_time, self.excess = start.step_time, start.overflow * tables.capacity.mean()

    def advance(self, weights: Weights, evaluations: int) -> tuple[Candidate, int]:
        tables, pipelined = self.model.tables, self.model.graph.microbatches > 1
        used, self.step_time, self.excess, best_time, best_excess = _run_rounds(
            tables, self.feeds, self.shop, self.saved, self.best, pipelined, weights, evaluations
        )
        return Candidate(best_excess / tables.capacity.mean(), best_time, *self.best), used

    def continue_from(self, assignment: Index, order: Index) -> None:
        self.shop.draft.assignment[:], self.shop.draft.order[:] = assignment, order


def anneal_stream(search: Search, start: Candidate) -> None:
    model, began = search.model, search.progress
    feeds = build_feeds(model)
    chains = [_Chain(search, feeds, start) for _ in range(num_threads())]
    scale = (
        float(mean_op_seconds(model).mean()) * model.graph.microbatches
        or start.step_time / model.graph.num_ops
    )
    fair_price = 0.0 if model.is_roomy else (start.step_time or 1.0) / model.cluster.memory.mean()
    markup, meetings = 1.0, 0
    while not (search.exhausted or search.solved):
        progress = (search.progress - began) / (1 - began)
        temperature = scale * K["hot"] * (K["cold"] / K["hot"]) ** progress
        weights = Weights(temperature, fair_price * markup, *(float(K[k]) for k in Weights._fields[2:]))
        left = search.affordable(len(chains) * 10**9)
        each = min(
            math.ceil(left / len(chains)), search.max_evaluations // 64 + 100 if left < 10**9 else 10**9
        )
        active = chains[: int(left // each)]
        for found, used in in_threads(lambda chain: chain.advance(weights, int(each)), active):
            search.record(found, used)
        leader = min(active, key=lambda chain: chain.step_time + weights.seconds_per_byte * chain.excess)
        markup = min(max(markup * (1.3 if leader.excess > 0 else 0.9), 0.3), 1e6)
        if progress * K["meet"] > meetings + 1:
            meetings += 1
            for chain in chains:
                chain.continue_from(leader.shop.draft.assignment, leader.shop.draft.order)
