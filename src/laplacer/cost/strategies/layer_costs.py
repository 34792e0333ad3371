"""What each layer costs one rank for one micro-batch, before any collective is timed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.op_times import op_times
from laplacer.cost.strategies.activations import Activations, activations_of
from laplacer.lowering.strategies.anatomy import Anatomy
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, floats
from laplacer.sources.options import OPTIMIZER_COPIES

# The parts of a layer's work. The first three are the passes of `schedules`.
PARTS = ("forward", "backward", "weights", "selective", "full")


class State(NamedTuple):
    """The bytes that stay on a device, before any sharding over data ranks."""

    weights: Floats
    trained: Floats  # the part of `weights` that gets gradients
    cache: Floats  # of keys and values, for the whole batch

    @classmethod
    def of(cls, graph: Graph) -> "State":
        """The state of each op."""
        beside, nothing = graph.state_bytes - graph.weight_bytes, np.zeros(graph.num_ops)
        if not graph.backward.any():
            return cls(graph.weight_bytes, nothing, beside)
        return cls(graph.weight_bytes, beside / (OPTIMIZER_COPIES[graph.info["optimizer"]] - 1), nothing)


class LayerCosts(NamedTuple):
    """The last axis of every array is the layer."""

    seconds: Floats  # (kinds of device, parts, layers)
    casting: Floats  # (kinds of device, layers): seconds to make the weights' 16-bit copies
    cast_bytes: Floats  # of those copies
    issuing: Floats  # (parts, layers): the host's seconds
    linear_layers: Floats  # (parts, layers): how many of a block's are called
    all_reduces: dict[float, Floats]  # by their bytes: how many tensor parallelism needs, as (parts, layers)
    activations: Activations
    state: State
    tied: State  # as single numbers: what the last layer shares with the first
    trained_tensors: Floats

    def state_in(self, ranks: int) -> State:
        """In a pipeline of several ranks, the last layer has a copy of the tied weights."""
        has_copy = np.arange(len(self.state.weights))[::-1] == (0 if ranks > 1 else -1)
        return State(*(own + tied * has_copy for own, tied in zip(self.state, self.tied, strict=True)))


def layer_costs(
    graph: Graph, anatomy: Anatomy, cluster: Cluster, kinds: Ints, issuing: Floats, tensor: int
) -> LayerCosts:
    """`graph` is the share of a micro-batch of one of `tensor` ranks. `kinds` has one device of each kind."""
    flow, layers, split = anatomy.flow, anatomy.layers, anatomy.split if tensor > 1 else None
    activations = activations_of(graph, anatomy, cluster, splits_loss=bool(split and split.head))
    masks = (
        ~graph.backward,
        graph.backward & ~flow.for_weights,
        flow.for_weights,
        *activations.rerun.values(),
    )

    def by_part(by_op: ArrayLike) -> Floats:
        values = np.asarray(by_op, float) * ~flow.casts_weight
        return floats([layers.totals(values * mask) for mask in masks])

    def as_python_runs(counts: Floats) -> Floats:
        """A selective checkpoint calls every op again, though some only hand back their results."""
        return counts[[0, 1, 2, 4, 4]]

    linear_layers = as_python_runs(by_part(flow.is_linear)) * layers.is_block
    summed = np.zeros(graph.num_ops)
    for op in np.flatnonzero(split.all_reduces).tolist() if split else ():
        if (sizes := flow.sizes[op]) and (result := sizes.results[0]):
            summed[op] = result.nbytes / graph.replicas
    seconds, state = op_times(graph, cluster).on(kinds[:, None]), State.of(graph)
    results = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops)
    return LayerCosts(
        seconds=floats([by_part(row) for row in seconds]),
        casting=floats([layers.totals(row * flow.casts_weight) for row in seconds]),
        cast_bytes=layers.totals(results * (flow.casts_weight & ~graph.backward)),
        issuing=as_python_runs(by_part(issuing)),
        linear_layers=linear_layers,
        all_reduces={nbytes: by_part(summed == nbytes) for nbytes in np.unique(summed[summed > 0]).tolist()},
        activations=activations,
        state=State(*map(layers.totals, state)),
        tied=State(*(column[layers.is_tied].sum() for column in state)),
        trained_tensors=layers.totals(graph.gradient_bytes > 0),
    )
