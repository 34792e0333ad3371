"""Annealing under any cost model, through batches of whole plans. The order stays the start's."""

import math

import numpy as np

from laplacer.cost.tables import Index
from laplacer.search.tracker import Candidate, Search, penalized

_HOTTEST, _COLDEST = 0.7, 0.007  # in units of the step time per group
_OPS_PER_BATCH, _LARGEST_BATCH, _FEWEST_BATCHES = 200_000, 64, 200
_CHAINS = 4  # they all go on from the best plan at each of `_MEETINGS`
_MEETINGS = (0.5, 0.75, 0.9)


def anneal_any(search: Search, start: Candidate) -> None:
    """Each chain scores several neighbours at once, and draws its next plan from them and its own.

    The draw is by Boltzmann weight, so a batch is worth about as many single steps while most
    moves fail. The cost model spreads the batch over the threads.
    """
    search.record(start, 0)
    if search.model.cluster.num_devices == 1:
        return
    moves, affordable = _Moves(search), search.affordable(10**9)
    batch = min(_LARGEST_BATCH, _OPS_PER_BATCH // search.model.graph.num_ops, affordable // _FEWEST_BATCHES)
    chains = _CHAINS if batch == _LARGEST_BATCH else 1
    width, each = max(2, batch // chains), np.arange(chains)
    began, meetings, leader = search.progress, list(_MEETINGS), start
    plans, costs = _copies(leader, chains)
    while not (search.exhausted or search.solved):
        cooled = (search.progress - began) / (1 - began)
        if meetings and cooled >= meetings[0]:
            plans, costs = _copies(leader, chains)
            meetings.pop(0)
        rows = moves.neighbours(np.repeat(plans, width, axis=0))
        rows[::3] = moves.neighbours(rows[::3])  # two changes at once can pass a full device
        times, overflow = search.score(rows, start.order)
        top = np.lexsort((times, overflow))[0]
        if (overflow[top], times[top]) < leader.rank:
            leader = Candidate(overflow[top], times[top], rows[top], start.order)
        scale = (leader.step_time or 1.0) / len(leader.assignment)
        temperature = scale * _HOTTEST * (_COLDEST / _HOTTEST) ** cooled
        options = np.column_stack([_costs(times, overflow).reshape(chains, width), costs])
        choice = (options - temperature * search.rng.gumbel(size=options.shape)).argmin(axis=1)
        leaves = choice < width
        plans[leaves], costs = rows[(each * width + choice)[leaves]], options[each, choice]


def _costs(times: np.ndarray, overflow: np.ndarray) -> np.ndarray:
    return penalized(np.where(overflow > 0, np.maximum(times, 1e-9), times), overflow)


def _copies(plan: Candidate, count: int) -> tuple[Index, np.ndarray]:
    costs = _costs(np.full(count, plan.step_time), np.full(count, plan.overflow))
    return np.tile(plan.assignment, (count, 1)), costs


class _Moves:
    """Random changes to many assignments at once."""

    def __init__(self, search: Search) -> None:
        graph = search.model.graph
        self.rng, self.tables = search.rng, search.model.tables
        ends = graph.group_of[np.array(graph.edges)]
        ends = ends[:, ends[0] != ends[1]]
        self.edges = np.concatenate([ends, ends[::-1]], axis=1)
        self.position = np.empty(graph.num_groups, np.int32)  # of each group, by its first op in the order
        first = np.unique(graph.group_of[graph.order], return_index=True)[1]
        self.position[np.argsort(first)] = np.arange(graph.num_groups)

    def neighbours(self, rows: Index) -> Index:
        """Send a run of groups from one device to another; a quarter of the time, trade the two's parts.

        The run starts at a random group, or at one end of a cut edge to join the other end.
        """
        rng, count, groups, devices = self.rng, len(rows), len(self.position), len(self.tables.capacity)
        each, seed = np.arange(count), rng.integers(groups, size=count)
        target = (rows[each, seed] + rng.integers(1, devices, size=count)) % devices
        if self.edges.size:
            near, far = self.edges[:, rng.integers(self.edges.shape[1], size=(count, 8))]
            is_cut = rows[each[:, None], near] != rows[each[:, None], far]
            pick, joins = is_cut.argmax(axis=1), is_cut.any(axis=1) & (rng.random(count) < 0.5)
            seed = np.where(joins, near[each, pick], seed)
            target = np.where(joins, rows[each, far[each, pick]], target)
        length = np.exp(math.log(groups + 1) * rng.random(count) ** 2).astype(np.int32)
        first = self.position[seed] - (length - 1) * rng.integers(2, size=count, dtype=np.int32)
        inside = (self.position - first[:, None]).view(np.uint32) < length[:, None]
        source, trades = rows[each, seed], rng.random(count) < 0.25
        leaves = inside & (rows == source[:, None])
        returns = inside & (rows == target[:, None]) & trades[:, None]
        if not self.tables.allowed.all():
            leaves &= self.tables.obeyed(target[:, None])
            returns &= self.tables.obeyed(source[:, None])
        np.copyto(rows, target[:, None], where=leaves, casting="unsafe")
        np.copyto(rows, source[:, None], where=returns)
        return rows
