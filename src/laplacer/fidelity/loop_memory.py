"""The peak memory of the loop that hf_train_memory.csv measured, from a plan's own buffers.

    for _ in range(steps):
        model.zero_grad()
        outputs = model(**inputs)
        outputs.logits.sum().backward()

A plan has the gradients resident and keeps only the loss. This loop frees the gradients, and `outputs` lives
until the next forward pass has returned.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from laplacer.lowering.buffers import buffers_of, levels
from laplacer.lowering.copies import copies_of
from laplacer.lowering.workspace import partial_gradients, workspace_of
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import positions


def output_ops(inference: Graph) -> tuple[str, ...]:
    """The ops whose results the model returns: nothing else goes unread."""
    unread = np.setdiff1d(np.arange(inference.num_tensors), inference.read_tensor)
    return tuple(inference.op_names[op] for op in inference.tensor_producer[unread])


def peak_in_loop(graph: Graph, cluster: Cluster, plan: Plan, outputs: Collection[str]) -> float:
    """The loop's peak bytes, for a plan on one device. `outputs` names the ops whose results it holds."""
    assignment, order = plan.resolve(graph)
    device = assignment[graph.group_of]
    buffers = buffers_of(graph, order, device, copies_of(graph, order, device), workspace_of(graph, cluster))
    where, end = positions(order), graph.num_ops + 1
    held = np.flatnonzero(np.isin(graph.tensor_producer, [graph.op_index[name] for name in outputs]))
    gone = buffers.last + 1
    gone[held] = end
    group_end = np.zeros(graph.num_groups, where.dtype)
    np.maximum.at(group_end, graph.group_of, where + 1)
    lifetimes: tuple[tuple[Any, Any, Any], ...] = (
        (buffers.first, gone, buffers.nbytes),
        (where + 1, np.full_like(where, end), graph.gradient_bytes),  # until then, each is a buffer
        (where + 1, group_end[graph.group_of], partial_gradients(graph)),  # they wait for the other terms
        ([0], [where[graph.backward].min()], [buffers.nbytes[held].sum()]),  # the last step's outputs
    )
    _, level = levels(*(np.concatenate(column) for column in zip(*lifetimes, strict=True)))
    return float(graph.weight_bytes.sum() + level.max())
