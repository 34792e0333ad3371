"""Simulated annealing of devices and order under the stream model: the chains and their cooling."""

import math
from collections.abc import Callable
from functools import partial

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, index
from laplacer.cost.threads import in_threads, num_threads
from laplacer.cost.walk import new_schedule
from laplacer.search.draft import CrossGroupReads, cross_group_reads, new_draft
from laplacer.search.moves import new_move
from laplacer.search.pipeline import score_partition
from laplacer.search.random_state import new_random_state
from laplacer.search.ranks import mean_op_seconds, mean_transfer_seconds
from laplacer.search.rounds import AnnealingSettings, ChainState, run_rounds
from laplacer.search.tracker import Candidate, Search
from laplacer.search.windows import new_windows

# First and last temperature, in mean op times. Moving a pipeline's cut upsets every micro-batch
# until the order has caught up, so that takes more heat.
_COOLING, _PIPELINE_COOLING = (0.1, 0.01), (1.0, 0.04)
# Leaving a local optimum costs a few transfers, so slow links want a hotter start. A high temperature
# undoes the starting plan, which pays only with enough moves for each op to settle again.
_HEAT_PER_TRANSFER, _MOST_HEAT, _AMPLE_MOVES = 0.5, 4.0, 400
_MEETINGS = 12
_MEETINGS_SKIPPED = 3  # while two starts are still being compared
_COOLING_STEPS = 64  # at least, under a budget of evaluations
_UNLIMITED = 10**9


class Chain:
    """One thread's plan, and all its scratch space."""

    def __init__(self, search: Search, reads: CrossGroupReads, start: Candidate) -> None:
        tables = self.tables = search.model.tables
        self.reads, self.cost, self.overflows = reads, math.inf, start.overflow > 0
        self.state = ChainState(
            draft=new_draft(tables, reads, start.assignment, start.order),
            base=new_schedule(tables),
            windows=new_windows(tables),
            move=new_move(tables),
            random=new_random_state(search.rng),
            saved=(index(start.assignment), index(start.order)),
            best=(index(start.assignment), index(start.order)),
            pipelined=search.model.graph.microbatches > 1,
            # Only the clock needs it: without one, how often the kernel returns would only change the plan.
            link_work=search.model.cluster.num_links * math.isfinite(search.max_seconds),
        )

    def advance(self, settings: AnnealingSettings, evaluations: int) -> tuple[Candidate, int]:
        """The best plan of some rounds, and the evaluations that they took."""
        used, (excess, step_time), best = run_rounds(
            self.tables, self.reads, self.state, settings, evaluations
        )
        self.cost, self.overflows = step_time + settings.price * excess, excess > 0
        return Candidate(best[0] / self.tables.capacity.mean(), best[1], *self.state.best), used

    def continue_from(self, assignment: Index, order: Index) -> None:
        self.state.draft.assignment[:], self.state.draft.order[:] = assignment, order


def cooling(model: CostModel, step_time: float) -> Callable[[float, float], float]:
    """The temperature in seconds, from the share of the budget spent and the moves that a chain will make."""
    graph = model.graph
    scale = float(mean_op_seconds(model).mean()) * graph.microbatches or step_time / graph.num_ops
    hot, cold = _PIPELINE_COOLING if graph.microbatches > 1 else _COOLING
    transfer = float(mean_transfer_seconds(model).sum()) / max(graph.num_tensors, 1)
    barrier = min(_HEAT_PER_TRANSFER * transfer / (scale or 1.0), _MOST_HEAT)

    def temperature(progress: float, moves: float) -> float:
        first = hot + barrier * min(1.0, moves / (_AMPLE_MOVES * graph.num_ops))
        last = cold * (first / hot) ** (1 / 3)
        return float(scale * first * (last / first) ** progress)

    return temperature


def anneal_stream(search: Search, start: Candidate, rival: Candidate | None = None) -> None:
    """Cool geometrically over the budget. Memory's price rises while the leading chain overflows.

    The better start does not always anneal to the better plan, so a `rival` gets chains of its own at first.
    """
    model, began, reads = search.model, search.progress, cross_group_reads(search.model)
    starts, threads = [start] if rival is None else [start, rival], num_threads()
    chains = [Chain(search, reads, starts[n % len(starts)]) for n in range(max(threads, len(starts)))]
    temperature, before = cooling(model, start.step_time), search.evaluations
    fair_price = 0.0 if model._is_roomy else (start.step_time or 1.0) / float(model.cluster.memory.mean())
    markup, meetings = 1.0, 0 if rival is None else _MEETINGS_SKIPPED
    while not (search.exhausted or search.solved):
        progress = (search.progress - began) / (1 - began)
        expected_moves = (search.evaluations - before) / max(progress, 1e-9) / threads
        settings = AnnealingSettings(temperature(progress, expected_moves), fair_price * markup)
        left = search.affordable(_UNLIMITED)
        each = int(min(math.ceil(left / len(chains)), search.max_evaluations / _COOLING_STEPS + 100))
        active = chains[: left // each]
        advance = partial(Chain.advance, settings=settings, evaluations=each)
        for found, used in in_threads(advance, active) if threads > 1 else map(advance, active):
            search.record(found, used)
        leader = min(active, key=lambda chain: chain.cost)
        markup = min(max(markup * (1.3 if leader.overflows else 0.9), 0.3), 1e6)
        if progress * _MEETINGS > meetings + 1:
            meetings, chains = meetings + 1, chains[:threads]
            _meet(search, chains, leader)


def _meet(search: Search, chains: list[Chain], leader: Chain) -> None:
    """All go on from the leader, or from its devices in a fresh order if that is the best plan yet."""
    draft, before = leader.state.draft, search.incumbent
    if not search.exhausted:
        score_partition(search, draft.assignment)
    source = draft if search.incumbent is before else search.incumbent
    for chain in chains:
        chain.continue_from(source.assignment, source.order)
