"""A graph on a cluster, as the flat arrays that kernels read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laplacer.cost.host import Host
from laplacer.cost.op_times import OpTimes, op_times
from laplacer.cost.protocol import Capabilities
from laplacer.errors import LaplacerError
from laplacer.jit import step
from laplacer.lowering.workspace import workspace_of
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats, by_row, floats, row_starts

# Unsigned, because numba tests every signed index for a wrap from the end.
Index = NDArray[np.uint32]


def index(values: ArrayLike) -> Index:
    return np.array(values, dtype=np.uint32, order="C")


class Tables(NamedTuple):
    """Lists are compressed rows: op `i` reads `inputs[input_start[i]:input_start[i + 1]]`."""

    times: OpTimes
    host: Host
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
    workspace: Floats  # (ops,) bytes held while it runs
    update: Floats  # (groups,) bytes held while the optimizer runs
    rule_of: Index  # (groups,) groups with the same pins and bars share a row of `allowed`
    allowed: Bools  # (rules, devices)
    capacity: Floats  # (devices,)
    link_of: Index  # (devices, devices)
    latency: Floats  # (devices, devices)
    seconds_per_byte: Floats  # (devices, devices)

    def new_clocks(self, *shape: int) -> Floats:
        """An array for the time at which each device, and then each of the host's threads, is free."""
        return np.zeros((*shape, len(self.capacity) + self.host.threads))

    def most_bytes(self) -> float:
        """No plan needs more on one device."""
        return float(self.state.sum() + self.size.sum() + max(self.workspace.max(), self.update.sum()))

    def obeyed(self, assignments: np.ndarray) -> Bools:
        """Whether each group may be on its device. The last axis is the group."""
        obeyed: Bools = self.allowed[self.rule_of, assignments]
        return obeyed

    def only_devices(self) -> tuple[Bools, np.ndarray]:
        """The groups that have one device left to them, and those devices."""
        pinned = (self.allowed.sum(axis=1) == 1)[self.rule_of]
        return pinned, self.allowed.argmax(axis=1)[self.rule_of[pinned]]


@step
def is_allowed(tables: Tables, group: int, device: int) -> Any:
    return tables.allowed[tables.rule_of[group], device]


def build_tables(graph: Graph, cluster: Cluster, rules: Capabilities) -> Tables:
    """The published models, dataflow and max-load, know nothing of a host."""
    has_host, workspace = rules.time_rule in ("stream", None), workspace_of(graph, cluster)
    times, (rule_of, allowed) = op_times(graph, cluster), _allowed_devices(graph, cluster)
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
        times=times,
        host=Host.of(graph, cluster) if has_host else Host.none(cluster.num_devices),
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
        workspace=workspace.while_running,
        update=graph.per_group(workspace.at_end) * (rules.memory_rule != "state"),
        rule_of=rule_of,
        allowed=allowed,
        capacity=floats(cluster.memory),
        link_of=index(cluster.link_of),
        latency=floats(cluster.latency),
        seconds_per_byte=1 / cluster.bandwidth,
    )


def _allowed_devices(graph: Graph, cluster: Cluster) -> tuple[Index, Bools]:
    """`Tables.rule_of` and `Tables.allowed`. While they are gathered, a set of devices is an int's bits."""
    count, left = cluster.num_devices, dict[int, int]()
    everywhere = (1 << count) - 1
    rules = [(name, (device,), True) for name, device in graph.pinned.items()]
    for name, named, is_pin in [*rules, *((name, barred, False) for name, barred in graph.barred.items())]:
        if unknown := [device for device in named if device not in range(count)]:
            raise LaplacerError(
                f"op {name!r} is {'pinned to' if is_pin else 'barred from'} device {unknown[0]!r}, "
                f"which {cluster.name} lacks. Use 0 to {count - 1}."
            )
        group, bits = int(graph.group_of[graph.op_index[name]]), sum({1 << int(device) for device in named})
        left[group] = left.get(group, everywhere) & (bits if is_pin else ~bits)
        if not left[group]:
            raise LaplacerError(
                f"the pins and bars on the group of op {name!r} leave it no device. Lift one."
            )
    rows = {everywhere: 0} if len(left) < graph.num_groups else {}
    rule_of = np.zeros(graph.num_groups, np.uint32)
    for group, bits in left.items():
        rule_of[group] = rows.setdefault(bits, len(rows))
    packed = np.array([list(bits.to_bytes(count // 8 + 1, "little")) for bits in rows], np.uint8)
    return rule_of, np.unpackbits(packed, axis=1, count=count, bitorder="little").astype(bool)


def device_bits(tables: Tables) -> NDArray[np.uint64]:
    """An empty set of devices for each tensor; see `walk.first_visit`."""
    return np.zeros((len(tables.size), (len(tables.capacity) + 63) // 64), np.uint64)
