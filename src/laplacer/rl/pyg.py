"""What `Graph.to_pyg` returns."""

from dataclasses import replace

import numpy as np
import torch
from torch_geometric.data import Data

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.cost.op_times import op_times
from laplacer.errors import LaplacerError
from laplacer.nn.grouped_data import GroupedData
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, floats
from laplacer.rl.instance import prepare
from laplacer.sources import load_cluster

_REFERENCE = "1xA100"


def as_encoders_get_it(graph: Graph, cluster: Cluster) -> Data:
    if not isinstance(cluster, Cluster):
        raise LaplacerError(f"cluster = {cluster!r} is no Cluster. Give lp.load_cluster(...).")
    return prepare(evaluator_of(Simulator(graph, cluster))).data


def by_op(graph: Graph) -> Data:
    """`x`: log(1 + v) of microseconds, FLOPs, bytes moved, state and output bytes, then the backward flag.

    `edge_attr` is log(1 + bytes) of the tensor read, and `group` each op's group.
    """
    output_bytes = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops)
    seconds = np.tile(_op_seconds(graph.whole), graph.microbatches)
    sizes = [seconds * 1e6, graph.flops, graph.bytes_moved, graph.state_bytes]
    return GroupedData(
        x=torch.tensor(np.column_stack([*np.log1p([*sizes, output_bytes]), graph.backward])).float(),
        edge_index=torch.tensor(np.stack(graph.edges)).long(),
        edge_attr=torch.tensor(np.log1p(graph.tensor_bytes[graph.read_tensor, None])).float(),
        group=torch.tensor(graph.group_of).long(),
    )


def _op_seconds(graph: Graph) -> Floats:
    """An op's own time; else its first measured one on any kind of device; else the estimate for an A100."""
    seconds = graph.seconds
    for measured in graph.kind_seconds.values():
        seconds = np.where(np.isnan(seconds), measured, seconds)
    if not np.isnan(seconds).any():
        return floats(seconds)
    timed = replace(graph, seconds=seconds, kind_seconds={})
    return floats(
        np.where(np.isnan(seconds), op_times(timed, load_cluster(_REFERENCE)).seconds[:, 0], seconds)
    )
