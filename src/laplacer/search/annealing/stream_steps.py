"""Metropolis steps under the stream model: moves inside windows of the order, scored incrementally."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.ledger import settle
from laplacer.cost.tables import Tables
from laplacer.cost.walk import WalkTimes
from laplacer.jit import routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.annealing import moves
from laplacer.search.annealing.draft import CrossGroupReads, Draft
from laplacer.search.annealing.loop import Solution
from laplacer.search.annealing.metropolis import metropolis
from laplacer.search.annealing.moves import Move
from laplacer.search.annealing.windows import Windows, resimulate
from laplacer.search.random_state import RandomState, below, log_uniform, uniform

# On generated graphs, halving or doubling any of these changed step times by less than a new seed did.
_SHIFT_SHARE, _RANGE_SHARE, _SWAP_SHARE = 0.3, 0.05, 0.3  # of moves
_RIVALS = 3  # a move takes the op with the least slack of one more than this many
# A move that is this many temperatures past its allowance seldom wins that back in earlier windows.
_HOPELESS = 2.0


class ChainState(NamedTuple):
    draft: Draft
    base: WalkTimes  # of the draft as the round found it
    windows: Windows
    move: Move
    changed: NDArray[np.int64]  # the first window that the move changes, and the one after the last
    excess: Floats  # bytes over capacity before the move, and after it: NaN until it is in the ledger
    random: RandomState
    saved: Solution  # to go back to if the round is rejected
    best: Solution
    pipelined: bool
    keeps_devices: bool  # whether moves change only the order
    link_work: int  # what a round spends on every link's state, counted as ops simulated


class AnnealingSettings(NamedTuple):
    temperature: float  # seconds
    price: float  # seconds per byte over capacity; 0 if no plan can overflow
    work: float = 2e6  # ops simulated between returns to Python: some tens of milliseconds
    most_work: int = 2**62  # of one round, which nothing can cut short


_Problem = tuple[Tables, CrossGroupReads, int]  # with the count of windows


@step
def draw_move(tables: Tables, reads: CrossGroupReads, chain: ChainState, window: int) -> None:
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
    if roll < _SHIFT_SHARE or not movable[tables.group_of[op]] or chain.keeps_devices:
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
    moves.book_move(tables, chain.draft, chain.move, -1)
    moves.toggle(tables, reads, chain.draft, chain.move)
    moves.book_move(tables, chain.draft, chain.move, 1)


@step
def _propose(problem: _Problem, chain: ChainState, settings: AnnealingSettings) -> bool:
    tables, reads, count = problem
    window = below(chain.random, count)
    draw_move(tables, reads, chain, window)
    chain.changed[0], chain.changed[1] = (
        (0, count) if chain.move.counts[moves.GROUPS] else (window, window + 1)
    )
    return bool(chain.move.counts[moves.OPS])


@step
def _evaluate(problem: _Problem, chain: ChainState, settings: AnnealingSettings, allowance: float) -> float:
    """The backward pass weighs most, so it goes first. Memory is counted only if the time passes."""
    (tables, reads, _), draft, windows, slower = problem, chain.draft, chain.windows, 0.0
    moves.toggle(tables, reads, draft, chain.move)
    chain.excess[1] = np.nan
    hopeless = allowance + _HOPELESS * settings.temperature + settings.price * chain.excess[0]
    for window in range(chain.changed[1] - 1, chain.changed[0] - 1, -1):
        windows.trial[window] = resimulate(tables, reads, draft, chain.base, windows, window)
        slower += windows.trial[window] - windows.value[window]
        if slower > hopeless:
            return slower
    if settings.price == 0 or slower - settings.price * chain.excess[0] > allowance:
        return slower
    moves.toggle(tables, reads, draft, chain.move)
    switch_booked(tables, reads, chain)
    chain.excess[1] = settle(tables, draft.assignment, draft.order, draft.ledger)
    return float(slower + settings.price * (chain.excess[1] - chain.excess[0]))


@step
def _keep(problem: _Problem, chain: ChainState, settings: AnnealingSettings) -> None:
    if settings.price > 0:
        chain.excess[0] = chain.excess[1]
    for window in range(chain.changed[0], chain.changed[1]):
        chain.windows.value[window] = chain.windows.trial[window]


@step
def _undo(problem: _Problem, chain: ChainState, settings: AnnealingSettings) -> None:
    tables, reads, _ = problem
    if np.isnan(chain.excess[1]):
        moves.toggle(tables, reads, chain.draft, chain.move)
    else:
        switch_booked(tables, reads, chain)


_steps = step(metropolis(propose=_propose, evaluate=_evaluate, keep=_keep, undo=_undo))


@routine
def anneal_windows(
    tables: Tables,
    reads: CrossGroupReads,
    chain: ChainState,
    count: int,
    excess: float,
    settings: AnnealingSettings,
    tries: int,
) -> tuple[int, float]:
    """Returns the moves scored and the estimated change in cost."""
    chain.excess[0] = excess
    for window in range(count):
        chain.windows.value[window] = resimulate(
            tables, reads, chain.draft, chain.base, chain.windows, window
        )
    result: tuple[int, float] = _steps((tables, reads, count), chain, settings, tries)
    return result
