"""Annealing of devices and order under the stream model."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import index
from laplacer.cost.threads import num_threads
from laplacer.cost.walk import new_walk_times
from laplacer.search.annealing.draft import CrossGroupReads, cross_group_reads, new_draft
from laplacer.search.annealing.loop import Solution
from laplacer.search.annealing.moves import new_move
from laplacer.search.annealing.rounds import run_rounds
from laplacer.search.annealing.stream_steps import AnnealingSettings, ChainState
from laplacer.search.annealing.windows import new_windows
from laplacer.search.pipeline import score_partition
from laplacer.search.random_state import new_random_state
from laplacer.search.scheduling.ranks import mean_op_seconds, mean_transfer_seconds
from laplacer.search.tracker import Candidate, Search

# First and last temperature, in mean op times. Moving a pipeline's cut upsets every micro-batch
# until the order has caught up, so that takes more heat.
_COOLING, _PIPELINE_COOLING = (0.1, 0.01), (1.0, 0.04)
# Leaving a local optimum costs a few transfers, so slow links want a hotter start. A high temperature
# undoes the starting plan, which pays only with enough moves for each op to settle again.
_HEAT_PER_TRANSFER, _MOST_HEAT, _AMPLE_MOVES = 0.5, 4.0, 400
_COOLING_STEPS = 64  # at least, under a budget of evaluations
# The temperature falls only between calls of the kernel, so a short budget needs short calls.
_WORK_PER_SECOND, _WORK = 5e6, (1e4, 2e6)
_ROUND_SHARE = 0.25  # of the seconds left. On a million ops, a full round would outlast them
_MEETINGS, _MOVES_PER_MEETING = (3, 12), 5  # the second is for each op: a meeting schedules them all anew
_SECONDS_PER_MOVE = 4e-6  # roughly


def moves_left(search: Search) -> float:
    """About how many moves one chain could make with the rest of the budget."""
    seconds = search.max_seconds - search.seconds
    return min(search.max_evaluations - search.evaluations, seconds / _SECONDS_PER_MOVE)


class StreamChain:
    """One thread's plan, and all its scratch space."""

    def __init__(
        self, search: Search, reads: CrossGroupReads, start: Candidate, keeps_devices: bool = False
    ) -> None:
        tables = self.tables = search.evaluator.tables
        self.reads, self.cost, self.overflows = reads, math.inf, start.overflow > 0
        self.state = ChainState(
            draft=new_draft(tables, reads, start.assignment, start.order),
            base=new_walk_times(tables),
            windows=new_windows(tables),
            move=new_move(tables),
            changed=np.zeros(16, np.int64),  # padded, as `random` is
            excess=np.zeros(16),
            random=new_random_state(search.rng),
            saved=(index(start.assignment), index(start.order)),
            best=(index(start.assignment), index(start.order)),
            pipelined=search.evaluator.graph.microbatches > 1,
            keeps_devices=keeps_devices or len(tables.capacity) == 1,
            # Only the clock needs it: without one, how often the kernel returns would only change the plan.
            link_work=search.evaluator.cluster.num_links * math.isfinite(search.max_seconds),
        )

    def advance(self, settings: AnnealingSettings, evaluations: int) -> tuple[Candidate, int]:
        """The best plan of some rounds, and the evaluations that they took."""
        used, (excess, step_time), best = run_rounds(
            self.tables, self.reads, self.state, settings, evaluations
        )
        self.cost, self.overflows = step_time + settings.price * excess, excess > 0
        return Candidate(best[0] / self.tables.capacity.mean(), best[1], *self.state.best), used

    def continue_from(self, solution: Solution) -> None:
        self.state.draft.assignment[:], self.state.draft.order[:] = solution


def cooling(evaluator: Evaluator, step_time: float) -> Callable[[float, float], float]:
    """The temperature in seconds, from the share of the budget spent and the moves that a chain will make."""
    graph = evaluator.graph
    scale = float(mean_op_seconds(evaluator).mean()) * graph.microbatches or step_time / graph.num_ops
    hot, cold = _PIPELINE_COOLING if graph.microbatches > 1 else _COOLING
    transfer = float(mean_transfer_seconds(evaluator).sum()) / max(graph.num_tensors, 1)
    barrier = min(_HEAT_PER_TRANSFER * transfer / (scale or 1.0), _MOST_HEAT)

    def temperature(progress: float, moves: float) -> float:
        first = hot + barrier * min(1.0, moves / (_AMPLE_MOVES * graph.num_ops))
        last = cold * (first / hot) ** (1 / 3)
        return float(scale * first * (last / first) ** progress)

    return temperature


class StreamAnnealer:
    """Cools geometrically over the budget. Memory's price rises while the leading chain overflows."""

    def __init__(
        self,
        search: Search,
        start: Candidate,
        cooled: float = 0.0,
        cut_chances: csr_array | None = None,
        keeps_devices: bool = False,
    ) -> None:
        evaluator = search.evaluator
        self.search, self.threads, self.cooled = search, num_threads(), cooled
        self.keeps_devices = keeps_devices
        meetings = moves_left(search) / (_MOVES_PER_MEETING * evaluator.graph.num_ops)
        self.meetings = int(np.clip(meetings, *_MEETINGS))
        self.work = float(np.clip(_WORK_PER_SECOND * (search.max_seconds - search.seconds), *_WORK))
        self.stride = search.max_evaluations / _COOLING_STEPS + 100
        self.reads = cross_group_reads(evaluator, cut_chances)
        self.temperature = cooling(evaluator, start.step_time)
        mean_memory, self.markup = float(evaluator.cluster.memory.mean()), 1.0
        self.fair_price = 0.0 if evaluator.is_roomy else (start.step_time or 1.0) / mean_memory

    def new_chain(self, start: Candidate) -> StreamChain:
        return StreamChain(self.search, self.reads, start, self.keeps_devices)

    def settings(self, progress: float, moves: float, leader: StreamChain | None) -> AnnealingSettings:
        if leader:
            self.markup = min(max(self.markup * (1.3 if leader.overflows else 0.9), 0.3), 1e6)
        temperature = self.temperature(self.cooled + (1 - self.cooled) * progress, moves)
        left = _WORK_PER_SECOND * (self.search.max_seconds - self.search.seconds)
        most_work = int(min(max(_ROUND_SHARE * left, _WORK[1]), 2**62))
        return AnnealingSettings(temperature, self.fair_price * self.markup, self.work, most_work)

    def meeting_point(self, leader: StreamChain) -> Solution:
        """The leader's plan, or its devices in a fresh order if that is the best plan yet."""
        search, draft, before = self.search, leader.state.draft, self.search.incumbent
        if not search.exhausted:
            score_partition(search, draft.assignment)
        source = draft if search.incumbent is before else search.incumbent
        return source.assignment, source.order
