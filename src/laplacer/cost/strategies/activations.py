"""The activations of each layer for one micro-batch, by the memory rule of `lowering/buffers.py`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laplacer.cost.gpu.fusion import fuse
from laplacer.lowering.buffers import buffers_of, levels
from laplacer.lowering.copies import copies_of
from laplacer.lowering.strategies.anatomy import Anatomy
from laplacer.lowering.workspace import Workspace, workspace_of
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats, positions


class Activations(NamedTuple):
    """The bytes of each layer's activations. A layer's input counts as its own."""

    kept: dict[str, Floats]  # from the forward pass to the backward pass, by the kind of recomputation
    peak: Floats  # while the layer runs, with what it keeps
    peak_of_sharded: Floats  # without new gradients of weights, which sharding counts by itself
    passed_on: Floats  # to the next layer
    linear_results: Floats  # of its linear layers. Their gradients are as large
    shared: float  # of masks and positions, which every stage makes for itself
    rerun: dict[str, Bools]  # by op: what each kind of recomputation runs again


def activations_of(graph: Graph, anatomy: Anatomy, cluster: Cluster, splits_loss: bool) -> Activations:
    """Count each layer's activations in `graph`, which is one rank's share of a micro-batch."""
    flow, layers, maker = anatomy.flow, anatomy.layers, graph.tensor_producer
    device, where, tensors = np.zeros(graph.num_ops, np.int32), positions(graph.order), graph.num_tensors
    # What a graph holds only for a tied or a cached weight is counted with the weights.
    scratch = Workspace(workspace_of(graph, cluster).while_running, np.zeros(graph.num_ops))
    buffers = buffers_of(graph, graph.order, device, copies_of(graph, graph.order, device), scratch)
    buffers.nbytes[:tensors][flow.casts_weight[maker]] = 0
    if graph.info.get("compiled"):  # only the blocks are, so the loss keeps all of its large tensors
        is_inside = layers.is_block[layers.made_in] & ~layers.is_carried
        is_unwritten = fuse(graph, graph.replicas).is_unwritten & is_inside
        buffers = replace(buffers, last=_with_inputs_kept(graph, is_unwritten, buffers.last))
        buffers.nbytes[:tensors][is_unwritten] = 0

    nbytes, owner = buffers.nbytes[:tensors], layers.made_in + layers.is_carried
    turn = where[graph.backward].min(initial=graph.num_ops)
    is_saved = ~graph.backward[maker] & (buffers.last[:tensors] >= turn) & (nbytes > 0)

    def by_layer(chosen: Bools) -> Floats:
        return floats(np.bincount(owner, nbytes * chosen, layers.count))

    saved, inputs = by_layer(is_saved), by_layer(layers.is_carried)
    peaks, without_gradients = floats([saved, saved]), buffers.nbytes.copy()
    without_gradients[flow.for_weights[graph.order[buffers.first]]] = 0
    for peak, sizes in zip(peaks, (buffers.nbytes, without_gradients), strict=True):
        held = levels(buffers.first, buffers.last + 1, sizes, np.arange(graph.num_ops))[1]
        np.maximum.at(peak, layers.of_op, held[where] - (np.cumsum(saved) - saved)[layers.of_op])
    if splits_loss:  # the backward pass of `loss_parallel` makes one more tensor of the scores' size
        peaks[:, -1] += nbytes[np.array(graph.op_types)[maker] == "_log_softmax"].max(initial=0)

    # A checkpoint stops once it has made the last tensor that the backward pass reads.
    last_needed = np.full(layers.count, -1)
    is_own = is_saved & ~layers.is_carried
    np.maximum.at(last_needed, layers.made_in[is_own], where[maker[is_own]])
    in_full = ~graph.backward & (where <= last_needed[layers.of_op]) & layers.is_block[layers.of_op]
    is_costly = (flow.is_linear | (np.array(graph.op_types) == "attention")) & ~graph.backward
    selected = inputs + by_layer(is_costly[maker] & ~layers.is_carried)
    kept = {"selective": selected, "full": inputs}
    kept = {kind: np.where(layers.is_block, np.minimum(own, saved), saved) for kind, own in kept.items()}
    shared = nbytes[(layers.made_in == 0) & (layers.read_until > 0) & ~layers.is_carried].sum()
    rerun = {"selective": in_full & ~is_costly, "full": in_full}
    results = by_layer((flow.is_linear & ~graph.backward)[maker])
    passed_on = layers.passed_on(nbytes)
    return Activations({"none": saved, **kept}, peaks[0], peaks[1], passed_on, results, float(shared), rerun)


def _with_inputs_kept(graph: Graph, is_unwritten: Bools, last: Ints) -> Ints:
    """A value that a fused kernel works out again needs its inputs for as long as it is needed itself."""
    last, unwritten = last.copy(), np.flatnonzero(is_unwritten)
    while True:
        needed_until = np.full(graph.num_ops, -1, np.int32)
        np.maximum.at(needed_until, graph.tensor_producer[unwritten], last[unwritten])
        if (needed_until[graph.read_op] <= last[graph.read_tensor]).all():
            return last
        np.maximum.at(last, graph.read_tensor, needed_until[graph.read_op])
