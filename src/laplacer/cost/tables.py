"""A graph on a cluster, as the flat arrays that kernels read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laplacer.cost.op_times import op_times
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats, by_row, floats, row_starts

# Unsigned, because numba tests every signed index for a wrap from the end.
Index = NDArray[np.uint32]


def index(values: ArrayLike) -> Index:
    return np.array(values, dtype=np.uint32, order="C")


class Tables(NamedTuple):
    """Lists are compressed rows: op `i` reads `inputs[input_start[i]:input_start[i + 1]]`."""

    seconds: Floats  # (ops, columns)
    column_of: Index  # (devices,)
    group_of: Index  # (ops,)
    member_start: Index
    members: Index  # ops, by group
    input_start: Index
    inputs: Index  # tensors, by reader
    output_start: Index
    outputs: Index  # tensors, by producer
    reader_start: Index
    readers: Index  # ops, by tensor
    producer: Index  # (tensors,)
    size: Floats  # (tensors,)
    state: Floats  # (groups,)
    allowed: Bools  # (groups, devices)
    capacity: Floats  # (devices,)
    link_of: Index  # (devices, devices)
    latency: Floats  # (devices, devices)
    seconds_per_byte: Floats  # (devices, devices)


def build_tables(graph: Graph, cluster: Cluster) -> Tables:
    seconds, column_of = op_times(graph, cluster)
    lists = (
        *by_row(graph.group_of[graph.order], graph.order, graph.num_groups),
        *by_row(graph.read_op, graph.read_tensor, graph.num_ops),
        *by_row(graph.tensor_producer, np.arange(graph.num_tensors), graph.num_ops),
        row_starts(graph.read_tensor, graph.num_tensors),
        graph.read_op,
    )
    member_start, members, input_start, inputs, output_start, outputs, reader_start, readers = map(
        index, lists
    )
    return Tables(
        seconds=seconds,
        column_of=index(column_of),
        group_of=index(graph.group_of),
        member_start=member_start,
        members=members,
        input_start=input_start,
        inputs=inputs,
        output_start=output_start,
        outputs=outputs,
        reader_start=reader_start,
        readers=readers,
        producer=index(graph.tensor_producer),
        size=floats(graph.tensor_bytes),
        state=graph.per_group(graph.state_bytes),
        allowed=_allowed_devices(graph, cluster),
        capacity=floats(cluster.memory),
        link_of=index(cluster.link_of),
        latency=floats(cluster.latency),
        seconds_per_byte=1 / cluster.bandwidth,
    )


def _allowed_devices(graph: Graph, cluster: Cluster) -> Bools:
    devices = np.arange(cluster.num_devices)
    allowed = np.ones((graph.num_groups, len(devices)), bool)
    rules = [(name, (device,), True) for name, device in graph.pinned.items()]
    for name, named, is_pin in [*rules, *((name, barred, False) for name, barred in graph.barred.items())]:
        if unknown := [device for device in named if device not in range(len(devices))]:
            raise LaplacerError(
                f"op {name!r} is {'pinned to' if is_pin else 'barred from'} device {unknown[0]!r}, "
                f"which {cluster.name} lacks. Use 0 to {len(devices) - 1}."
            )
        row = allowed[graph.group_of[graph.op_index[name]]]
        row &= np.isin(devices, named) == is_pin
        if not row.any():
            raise LaplacerError(
                f"the pins and bars on the group of op {name!r} leave it no device. Lift one."
            )
    return allowed


def device_bits(tables: Tables) -> NDArray[np.uint64]:
    """An empty set of devices for each tensor; see `timing.first_visit`."""
    return np.zeros((len(tables.size), (len(tables.capacity) + 63) // 64), np.uint64)
