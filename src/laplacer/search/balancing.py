"""What the one-shot partitioners share: memory estimates, and retries until a partition fits."""

from collections.abc import Callable

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.problem.arrays import Bools, Floats, floats, positions
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search.contiguous.scoring import obey_rules
from laplacer.search.contiguous.sequences import program_sequence
from laplacer.search.pipeline import is_pipelined, one_f_one_b, score_partition
from laplacer.search.starts import on_one_device
from laplacer.search.tracker import Search


def saved_for_backward(evaluator: Evaluator) -> Bools:
    """The tensors that the forward pass makes and the backward pass reads."""
    graph, saved = evaluator.graph, np.zeros(evaluator.graph.num_tensors, bool)
    saved[graph.read_tensor[graph.backward[graph.read_op]]] = evaluator.uses_order
    return saved & ~graph.backward[graph.tensor_producer]


def lasting_bytes(evaluator: Evaluator) -> Floats:
    """Each group's state, and the larger of what it saves for the backward pass and what its update needs."""
    graph = evaluator.graph
    home, saved = graph.group_of[graph.tensor_producer], graph.tensor_bytes * saved_for_backward(evaluator)
    in_flight = share_in_flight(evaluator) * np.bincount(home, saved, graph.num_groups)
    return floats(evaluator.tables.state + np.maximum(in_flight, evaluator.tables.update))


def share_in_flight(evaluator: Evaluator) -> float:
    """1F1B holds the activations of at most one micro-batch for each device."""
    return min(1.0, evaluator.cluster.num_devices / evaluator.graph.microbatches)


def fall_back_if_cut_short(search: Search) -> None:
    if UNTRIED in search.details:
        score_quick_plans(search)


def score_quick_plans(search: Search) -> None:
    """For a budget that allowed nothing better: one device, or else stages that fill all devices alike."""
    evaluator = search.evaluator
    if search.best is None:
        search.score(on_one_device(search.evaluator))
    if not search.fits and search.affordable(1):
        sequence, room = program_sequence(evaluator), np.cumsum(evaluator.cluster.memory)
        need = lasting_bytes(evaluator)[sequence] + 1
        stage = np.searchsorted(room[:-1] / room[-1], (np.cumsum(need) - need / 2) / need.sum())
        assignment = obey_rules(evaluator, stage[positions(sequence)])
        search.score(assignment, one_f_one_b(evaluator, assignment) if is_pipelined(evaluator) else None)


def rebalance_until_it_fits(search: Search, partition: Callable[[Floats], np.ndarray], tries: int) -> None:
    """Score `partition(factors)`, where a device's factor scales its usual share of the graph.

    The factors start at 1. While nothing fits, they move towards equally full devices.
    """
    evaluator, factors, seen = search.evaluator, np.ones(search.evaluator.cluster.num_devices), set[bytes]()
    for _ in range(tries):
        if search.exhausted:
            return
        assignment = obey_rules(evaluator, partition(factors))
        if assignment.tobytes() not in seen:
            seen.add(assignment.tobytes())
            score_partition(search, assignment)
        if search.fits:
            return
        order = one_f_one_b(evaluator, assignment) if is_pipelined(evaluator) else None
        fullness = evaluator.peaks_of(assignment, order) / evaluator.cluster.memory + 1e-9
        factors *= np.sqrt(np.clip(fullness.mean() / fullness, 0.25, 2))
        factors /= factors.mean()
