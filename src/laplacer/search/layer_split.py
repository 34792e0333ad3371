"""Whole layers in order, balanced by their weights."""

import re
from functools import partial

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints, positions
from laplacer.search.balancing import lasting_bytes, rebalance_until_it_fits
from laplacer.search.contiguous.sequences import program_sequence
from laplacer.search.tracker import Search

# A path up to its first numbered part: `model.layers.3`, `layer2.0` or `Mixed_5b`.
_NUMBERED = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)|[^\d]*\d[^.]*")
_TRIES = 16  # with corrected shares, at each of its three steps


def score_layer_split(search: Search) -> None:
    """Score splits into whole layers until one fits. The search must have no plan yet."""
    graph, memory = search.evaluator.graph.whole, search.evaluator.cluster.memory
    sequence, lasting = program_sequence(search.evaluator), lasting_bytes(search.evaluator)
    weights = graph.per_group(graph.weight_bytes)
    layer = _layer_of_group(graph, sequence, weights)
    for unit, sizes in ((layer, weights), (layer, lasting), (positions(sequence), lasting)):
        if not search.fits:
            amounts = floats(np.bincount(unit, sizes if sizes.any() else lasting))
            rebalance_until_it_fits(search, partial(_split_by_share, unit, amounts, memory), _TRIES)


def _layer_of_group(graph: Graph, sequence: Ints, weights: Floats) -> Ints:
    """Layers are numbered modules, other modules with weights, and lone groups; in the order they run."""
    first_op = np.unique(graph.group_of, return_index=True)[1].tolist()
    modules = [graph.modules[op] for op in first_op]
    layers = {modules[group]: modules[group] for group in np.flatnonzero(weights)}
    layers |= {module: found[0] for module in set(modules) if (found := _NUMBERED.match(module))}
    numbers, layer = dict[str | int, int](), np.zeros(len(sequence), np.int32)
    for group in sequence.tolist():
        layer[group] = numbers.setdefault(layers.get(modules[group]) or group, len(numbers))
    return layer


def _split_by_share(unit: Ints, amounts: Floats, memory: Floats, factors: Floats) -> Ints:
    """A unit goes to the device whose share holds its middle. An empty one follows the one before it."""
    amounts = amounts if amounts.any() else np.ones(len(amounts))
    middles = np.maximum.accumulate((np.cumsum(amounts) - amounts / 2) * (amounts > 0)) / amounts.sum()
    shares = np.cumsum(memory * factors)
    return ints(np.searchsorted(shares[:-1] / shares[-1], middles)[unit])
