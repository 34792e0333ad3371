"""A graph on a part of its batch: one replica's share, and micro-batches."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Floats
from laplacer.problem.generation_facts import cache_bytes
from laplacer.problem.graph_data import FLAG_COLUMNS, MAX_OPS, TEXT_COLUMNS, GraphData, SomeGraph
from laplacer.problem.op_sizes import NO_BATCH

# Times and op sizes stay those of the whole batch: how they shrink depends on the device (`cost.op_times`).
_REPEATED = ("seconds", "flops", "bytes_moved", "sizes_of", "mixes_samples", "group_of", *FLAG_COLUMNS)
_RESIDENT = ("state_bytes", "weight_bytes")
_NAMES = ("op_names", *TEXT_COLUMNS)


def part_bytes(graph: GraphData, parts: int) -> Floats:
    """Each tensor's size on 1 / `parts` of the batch. One that is known not to hold the batch stays whole."""
    return np.where(graph.tensor_batch_dim == NO_BATCH, graph.tensor_bytes, graph.tensor_bytes / parts)


def replica_share(graph: SomeGraph, replicas: int) -> SomeGraph:
    """The unsplit graph on one replica's share of the batch, without pins and bars."""
    return replace(
        graph,
        tensor_bytes=part_bytes(graph, replicas),
        state_bytes=graph.state_bytes - cache_bytes(graph) * (1 - 1 / replicas),
        batch_size=graph.batch_size and graph.batch_size // replicas,
        replicas=replicas,
        pinned={},
        barred={},
    )


def check_microbatches(graph: GraphData, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or (count := int(given)) < 1:
        raise LaplacerError(f"microbatches = {given!r}. Give a whole number from 1, or 'auto'.")
    if graph.batch_size and graph.batch_size % count:
        divisors = [m for m in range(1, min(graph.batch_size, 1024) + 1) if graph.batch_size % m == 0]
        raise LaplacerError(
            f"microbatches = {count} does not divide the batch of {graph.batch_size}. Choose from {divisors}."
        )
    if count * graph.num_ops > MAX_OPS:
        raise LaplacerError(f"microbatches = {count} makes over {MAX_OPS:,} ops. Use fewer.")
    return count


def split_batch(graph: SomeGraph, count: int) -> SomeGraph:
    if check_microbatches(graph, count) == 1:
        return graph

    def shifted(indices: Any, stride: int) -> Any:
        return (indices + stride * np.arange(count)[:, None]).ravel()

    others = (count - 1) * graph.num_ops
    columns: dict[str, Any] = {name: np.tile(getattr(graph, name), count) for name in _REPEATED}
    columns |= {name: getattr(graph, name) * count for name in _NAMES}
    columns |= {name: np.pad(getattr(graph, name), (0, others)) for name in _RESIDENT}
    return replace(
        graph,
        **columns,
        gradient_bytes=np.pad(graph.gradient_bytes, (others, 0)),
        kind_seconds={kind: np.tile(times, count) for kind, times in graph.kind_seconds.items()},
        tensor_producer=shifted(graph.tensor_producer, graph.num_ops),
        tensor_bytes=np.tile(part_bytes(graph, count), count),
        tensor_batch_dim=np.tile(graph.tensor_batch_dim, count),
        read_tensor=shifted(graph.read_tensor, graph.num_tensors),
        read_op=shifted(graph.read_op, graph.num_ops),
        split_from=graph,
    )
