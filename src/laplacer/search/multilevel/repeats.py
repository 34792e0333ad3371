"""Trying the plan of one repeated block on its repeats."""

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import index
from laplacer.problem.arrays import Ints, floats, positions
from laplacer.search import clock
from laplacer.search.annealing.loop import Solution
from laplacer.search.annealing.stream import moves_left
from laplacer.search.multilevel.orders import nearest_order
from laplacer.search.tracker import Search

_SOURCES = 8  # copies of a block whose plans are tried
_MOVES_PER_OP = 3  # finding the blocks and trying them takes about as long as this many
_FEWEST_COPIES, _FEWEST_OPS = 3, 0.05  # the second is the share of the graph that all copies hold


def score_repeats(search: Search) -> None:
    """Score tilings of each repeated block. A short budget skips this, and so does a pipeline."""
    graph = search.evaluator.graph
    if graph.microbatches > 1 or moves_left(search) < _MOVES_PER_OP * graph.num_ops:
        return
    for ops, _ in graph.repeated_blocks:
        if len(ops) >= _FEWEST_COPIES and ops.size >= _FEWEST_OPS * graph.num_ops:
            start, entries = search.incumbent, _entries(search.evaluator, ops)
            for source in search.rng.permutation(len(ops))[:_SOURCES]:
                if search.exhausted:
                    return
                search.score(*tiled(search.evaluator, (start.assignment, start.order), ops, entries, source))


def _entries(evaluator: Evaluator, ops: Ints) -> list[Ints]:
    """For each copy, the tensors that its forward ops read from outside it."""
    graph, (producers, readers) = evaluator.graph, evaluator.graph.edges
    copy, place = np.full((2, graph.num_ops), -1)
    copy[ops], place[ops] = np.indices(ops.shape)
    reads = np.flatnonzero(
        (copy[readers] >= 0) & (copy[producers] != copy[readers]) & ~graph.backward[readers]
    )
    reads = reads[np.lexsort((place[readers[reads]], copy[readers[reads]]))]
    return np.split(graph.read_tensor[reads], np.searchsorted(copy[readers[reads]], np.arange(1, len(ops))))


def tiled(evaluator: Evaluator, plan: Solution, ops: Ints, entries: list[Ints], source: int) -> Solution:
    """Every copy gets the source's devices and order. Devices are renamed so that inputs lie as they did."""
    with clock.stopped():
        from scipy.optimize import linear_sum_assignment  # slow to import, and most placers need none of it
    graph, devices = evaluator.graph, evaluator.cluster.num_devices
    assignment, place = index(plan[0]), floats(positions(plan[1]))
    pattern, sequence = assignment[graph.group_of[ops[source]]], np.argsort(place[ops[source]])
    holder = graph.group_of[graph.tensor_producer]
    homes = assignment[holder[entries[source]]]
    for copy, tensors in zip(ops, entries, strict=True):
        agreement = np.eye(devices)  # of renamings that serve as well, none is best
        if len(tensors) == len(homes):
            np.add.at(agreement, (homes, assignment[holder[tensors]]), graph.tensor_bytes[tensors])
        assignment[graph.group_of[copy]] = linear_sum_assignment(agreement, maximize=True)[1][pattern]
        place[copy[sequence]] = np.sort(place[copy])
    return assignment, nearest_order(evaluator.tables, evaluator.order, place)
