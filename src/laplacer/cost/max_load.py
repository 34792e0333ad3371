"""The max-load model (Tarnawski et al., NeurIPS 2020): a full pipeline is as slow as its busiest device."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.answers import checked
from laplacer.cost.bounds import work_bound
from laplacer.cost.critical_path import extreme_seconds
from laplacer.cost.model import CostModel
from laplacer.cost.op_times import OpTimes, by_group
from laplacer.cost.protocol import Capabilities
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.threads import over_rows
from laplacer.cost.walk import clear, duration
from laplacer.jit import kernel, step
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats, floats, row_starts
from laplacer.problem.hardware import fold_kind
from laplacer.timing import later


class LoadTables(NamedTuple):
    """The graph between groups. A net stands for all tensors with one producer and one set of readers."""

    seconds: Floats  # (groups, columns), sums of `times.seconds`
    times: OpTimes
    member_start: Index
    members: Index  # ops, by group
    pin_start: Index
    pins: Index  # groups, by net: the producer, then the readers
    size: Floats  # (nets,) bytes of all its tensors
    tensors: Floats  # (nets,) how many
    pays: Bools  # (devices,) whether transfers add to the device's load
    latency: Floats  # (devices, devices)
    seconds_per_byte: Floats  # (devices, devices)


class MaxLoad(CostModel):
    """The time per sample is the largest load: a device's op times, plus its transfers unless it is a CPU.

    Only resident state counts as memory.
    """

    name = "max_load"
    _built_in_rules = Capabilities(uses_order=False, time_rule="max_load", memory_rule="state")

    @cached_property
    def _load_tables(self) -> LoadTables:
        return load_tables(self.graph, self.cluster, self.tables)

    def loads(self, assignments: ArrayLike) -> Floats:
        """Seconds, `(batch, devices)`."""
        return loads_of_each(self._load_tables, self._checked(assignments, None)[0])

    def _own_loads(self, assignments: Index) -> Floats:
        """What `loads` returns, whoever wrote it."""
        if "loads" not in self._replaced_members:
            return loads_of_each(self._load_tables, assignments)
        loads = self.loads(assignments.astype(np.int64))
        return checked(self, "loads", loads, len(assignments), self.cluster.num_devices)

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        return floats(self._own_loads(assignments).max(axis=1))

    def _peak_memory(self, assignments: Index, orders: Index) -> Floats:
        rows, devices = len(assignments), self.cluster.num_devices
        cells = assignments + devices * np.arange(rows)[:, None]
        state = np.bincount(cells.ravel(), np.tile(self.tables.state, rows), rows * devices)
        return floats(state.reshape(rows, devices))

    def _plan_fields(self, assignment: Index, order: Index) -> dict[str, Any]:
        return {"busy_seconds": self._own_loads(assignment[None])[0].tolist()}

    def _lower_bound(self, tables: Tables) -> float:
        return work_bound(by_group(self.graph, extreme_seconds(tables)), tables)


def pays_for_transfers(cluster: Cluster) -> Bools:
    return np.array([fold_kind(device.kind) != "cpu" for device in cluster.devices])


def load_tables(graph: Graph, cluster: Cluster, tables: Tables) -> LoadTables:
    nets = _nets(graph)
    return LoadTables(
        seconds=by_group(graph, tables.times.seconds),
        times=tables.times,
        member_start=tables.member_start,
        members=tables.members,
        pin_start=index(np.cumsum([0, *map(len, nets)])),
        pins=index([group for pins in nets for group in pins]),
        size=floats([sum(sizes) for sizes in nets.values()]),
        tensors=floats([len(sizes) for sizes in nets.values()]),
        pays=pays_for_transfers(cluster),
        latency=tables.latency,
        seconds_per_byte=tables.seconds_per_byte,
    )


def loads_of_each(tables: LoadTables, assignments: Index) -> Floats:
    loads = np.empty((len(assignments), len(tables.pays)))

    def run(rows: slice) -> None:
        _fill_loads(tables, assignments[rows], np.zeros(loads.shape[1], bool), loads[rows])

    over_rows(run, len(assignments), assignments.shape[1])
    return loads


def _nets(graph: Graph) -> dict[tuple[int, ...], list[float]]:
    """The sizes of the tensors that leave their group, by the groups that they join."""
    starts, readers = row_starts(graph.read_tensor, graph.num_tensors).tolist(), graph.group_of[graph.read_op]
    homes, sizes = graph.group_of[graph.tensor_producer].tolist(), graph.tensor_bytes.tolist()
    groups, nets = readers.tolist(), dict[tuple[int, ...], list[float]]()
    for tensor, (home, size) in enumerate(zip(homes, sizes, strict=True)):
        if size and (others := set(groups[starts[tensor] : starts[tensor + 1]]) - {home}):
            nets.setdefault((home, *sorted(others)), []).append(size)
    return nets


@step
def group_duration(tables: LoadTables, group: int, device: int) -> Any:
    if len(tables.times.speed) == 0:
        return tables.seconds[group, tables.times.column_of[device]]
    seconds = 0.0
    for member in range(tables.member_start[group], tables.member_start[group + 1]):
        seconds += duration(tables.times, tables.members[member], device)
    return seconds


@step
def charge(tables: LoadTables, assignment: Index, net: int, sign: float, seen: Bools, loads: Floats) -> None:
    """Enter (sign 1) or withdraw (sign -1) one net. `seen` is all false between calls.

    Each device that receives it pays for its transfer. The sender pays once, for the slowest of them.
    """
    first, end = tables.pin_start[net], tables.pin_start[net + 1]
    home, slowest = assignment[tables.pins[first]], -1.0
    for pin in range(first + 1, end):
        device = assignment[tables.pins[pin]]
        if device != home and not seen[device]:
            seen[device] = True
            seconds = tables.tensors[net] * tables.latency[home, device]
            seconds += tables.size[net] * tables.seconds_per_byte[home, device]
            loads[device] += sign * seconds * tables.pays[device]
            slowest = later(slowest, seconds)
    if slowest >= 0:
        loads[home] += sign * slowest * tables.pays[home]
        for pin in range(first + 1, end):
            seen[assignment[tables.pins[pin]]] = False


@kernel
def _fill_loads(tables: LoadTables, assignments: Index, seen: Bools, loads: Floats) -> None:
    clear(loads)
    for row in range(len(loads)):
        assignment, load = assignments[row], loads[row]
        for group, device in enumerate(assignment):
            load[device] += group_duration(tables, group, device)
        for net in range(len(tables.size)):
            charge(tables, assignment, net, 1.0, seen, load)
