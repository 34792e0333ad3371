"""The time, traffic and memory of every stage between two candidate cuts, for one micro-batch."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.problem.arrays import Floats, Ints, floats, ints, positions
from laplacer.search.contiguous.stage_memory import stage_activations


class Stages(NamedTuple):
    """Stage (i, j) holds the groups `sequence[cuts[i]:cuts[j]]`. Sums run from the start to each cut."""

    cuts: Ints
    seconds: Floats  # (devices, cuts) sum
    barred: Floats  # (devices, cuts) sum of groups that may not be there
    state: Floats  # (cuts,) sum
    crossing: Floats  # (2, cuts) bytes that pass the cut onwards, and back
    messages: Floats  # (2, cuts) the number of those tensors
    exchanged: Floats  # (cuts, cuts) bytes that enter or leave the stage, once a tensor
    peak: Floats  # (cuts, cuts) the most bytes of tensors at one time
    held: Floats  # (cuts, cuts) bytes that wait for the backward pass


def measuring_seconds(evaluator: Evaluator, cuts: int) -> float:
    """Roughly how long `measure_stages` takes. Activations are counted anew from each cut."""
    graph, counts_activations = evaluator.graph.whole, evaluator.uses_order and not evaluator.is_roomy
    return (graph.num_ops + len(graph.read_op)) * (3e-7 + 1e-8 * cuts * counts_activations)


def measure_stages(evaluator: Evaluator, sequence: Ints, most_cuts: int) -> Stages:
    graph, tables = evaluator.graph.whole, evaluator.tables
    place = positions(sequence)[graph.group_of]
    size = tables.size[: graph.num_tensors]
    home = place[graph.tensor_producer]
    first, last = home.copy(), home.copy()
    np.minimum.at(first, graph.read_tensor, place[graph.read_op])
    np.maximum.at(last, graph.read_tensor, place[graph.read_op])

    def passing(amounts: Floats) -> Floats:
        ends = np.array([np.bincount(at + 1, amounts, len(sequence) + 1) for at in (first, home, last)])
        return floats(np.maximum(np.cumsum([ends[1] - ends[2], ends[0] - ends[1]], axis=1), 0))

    columns = tables.times.seconds[: graph.num_ops].T
    if tables.host.threads > 1:  # a stage is no faster than its own thread issues it
        columns = np.maximum(columns, tables.host.seconds[: graph.num_ops] * tables.host.pace.min())
    seconds = _running(np.array([np.bincount(place, column) for column in columns]))
    state, crossing = _running(tables.state[sequence]), passing(size)
    memory = state + _running(np.bincount(home, size, len(sequence)))
    rules = np.flatnonzero(np.diff(tables.rule_of[sequence])) + 1
    cuts = _choose_cuts([seconds.sum(axis=0), memory], crossing.sum(axis=0), rules, most_cuts)
    block = ints(np.searchsorted(cuts, place, side="right") - 1)
    groups = np.zeros((len(cuts) - 1, len(tables.allowed)))  # of each rule, in each block
    np.add.at(groups, (np.repeat(np.arange(len(groups)), np.diff(cuts)), tables.rule_of[sequence]), 1)
    peak = held = exchanged = np.zeros((len(cuts), len(cuts)))
    if not evaluator.uses_order:
        exchanged = _exchanged(evaluator, block, len(cuts))
    elif not evaluator.is_roomy:
        peak, held = stage_activations(evaluator, block, floats(state[cuts]))
        update = _running(tables.update[sequence])[cuts]
        peak = np.maximum(peak, update - update[:, None])
    return Stages(
        cuts=cuts,
        seconds=floats(seconds[:, cuts][tables.times.column_of] * tables.times.slowdowns()[:, None]),
        barred=_running((groups @ ~tables.allowed).T),
        state=floats(state[cuts]),
        crossing=floats(crossing[:, cuts]),
        messages=floats(passing(floats(size > 0))[:, cuts]),
        exchanged=exchanged,
        peak=peak,
        held=held,
    )


def _running(values: np.ndarray) -> Floats:
    return floats(np.insert(np.cumsum(values, axis=-1), 0, 0, axis=-1))


def _choose_cuts(sums: list[Floats], crossing: Floats, rules: np.ndarray, most: int) -> Ints:
    """The thinnest cut in each equal share of time and memory, and the cuts where pins and bars change."""
    count = len(crossing) - 1
    if count <= most:
        return ints(np.arange(count + 1))
    shares = [running / running[-1] for running in (*sums, np.arange(count + 1.0)) if running[-1] > 0]
    bucket = np.floor(np.average(shares, axis=0) * most)
    thinnest = np.lexsort((crossing, bucket))[np.unique(bucket, return_index=True)[1]]
    return ints(np.unique(np.concatenate([[0, count], thinnest, rules[:: 1 + len(rules) // most]])))


def _exchanged(evaluator: Evaluator, block: Ints, cuts: int) -> Floats:
    """Bytes that a stage touches, less those that only it touches.

    Stage (i, j) holds blocks i to j - 1, so "it holds blocks a to b" is the corner i <= a, j > b. A
    tensor adds a corner for each of its blocks, and takes one away for each two that follow each other.
    """
    graph, size = evaluator.graph.whole, evaluator.tables.size
    tensors = np.concatenate([np.arange(graph.num_tensors), graph.read_tensor])
    touches = tensors * cuts + block[np.concatenate([graph.tensor_producer, graph.read_op])]
    tensor, at = np.divmod(np.unique(touches), cuts)
    opens, closes = np.diff(tensor, prepend=-1) > 0, np.diff(tensor, append=graph.num_tensors) > 0
    corners = np.zeros((cuts, cuts))
    np.add.at(corners, (at, at + 1), size[tensor])
    np.subtract.at(corners, (at[~closes], at[~opens] + 1), size[tensor[~opens]])
    np.subtract.at(corners, (at[opens], at[closes] + 1), size[tensor[opens]])
    return floats(np.maximum(corners[::-1].cumsum(axis=0)[::-1].cumsum(axis=1), 0))
