"""When everything in one plan happens: ops, transfers, memory and the critical path."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import new_schedule, simulate
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, by_row, ints, positions


@dataclass(frozen=True, eq=False)
class Transfers:
    """One entry per tensor and receiving device, in the order they are issued. Zero bytes take no time."""

    tensor: Ints
    reader: Ints  # the first op to read the copy
    source: Ints
    target: Ints
    link: Ints
    start: Floats
    finish: Floats


@dataclass(frozen=True, eq=False)
class Timeline:
    """Simulated seconds. `device`, `start` and `finish` are indexed by op."""

    graph: Graph
    cluster: Cluster
    order: Ints
    device: Ints
    start: Floats
    finish: Floats
    transfers: Transfers

    @property
    def step_time(self) -> float:
        return float(self.finish.max())

    def memory(self, device: int) -> tuple[Floats, Floats]:
        """`(times, bytes)`: memory from each time on, with copies held from their transfer's start."""
        _, born, dies, size = self._lifetimes
        here, ops = (items[starts[device] : starts[device + 1]] for starts, items in self._by_device)
        times, moment = np.unique(np.concatenate([[0.0], born[here], dies[here]]), return_inverse=True)
        state = self.graph.state_bytes[ops].sum()
        levels = np.cumsum(np.bincount(moment, np.concatenate([[state], size[here], -size[here]])))
        return times[np.isfinite(times)], np.maximum(levels[np.isfinite(times)], 0.0)

    @property
    def peak_memory(self) -> Floats:
        peaks = np.zeros(self.cluster.num_devices)
        for device in np.unique(self.device).tolist():
            peaks[device] = self.memory(device)[1].max()
        return peaks

    @cached_property
    def _by_device(self) -> list[tuple[Ints, Ints]]:
        """The entries of `_lifetimes` on each device, and its ops."""
        homes = self._lifetimes[0], self.device
        return [by_row(home, np.arange(len(home)), self.cluster.num_devices) for home in homes]

    @cached_property
    def _lifetimes(self) -> tuple[Ints, Floats, Floats, Floats]:
        """Device, birth, death and size of every tensor, then of every copy."""
        graph, moves, devices = self.graph, self.transfers, self.cluster.num_devices
        tensor = np.concatenate([np.arange(graph.num_tensors), moves.tensor])
        where = np.concatenate([self.device[graph.tensor_producer], moves.target])
        keys = tensor * devices + where
        by_key = np.argsort(keys)
        read_keys = graph.read_tensor.astype(np.int64) * devices + self.device[graph.read_op]
        dies = np.full(len(keys), -np.inf)
        np.maximum.at(dies, by_key[np.searchsorted(keys[by_key], read_keys)], self.finish[graph.read_op])
        np.maximum.at(dies, moves.tensor, moves.finish)
        born = np.concatenate([self.start[graph.tensor_producer], moves.start])
        return where, born, np.abs(dies), graph.tensor_bytes[tensor]

    def critical_path(self) -> tuple[Ints, Ints]:
        """The ops, and the entries of `transfers`, of one unbroken chain that ends the step."""
        moves, count = self.transfers, self.graph.num_ops
        finish = np.concatenate([self.finish, moves.finish])  # events: ops, then transfers
        cause = np.concatenate(
            [_previous_of_same(self.device, self.order), self.graph.tensor_producer[moves.tensor]]
        )

        def blame(events: Ints, rivals: Ints) -> None:
            for event, rival in zip(events.tolist(), rivals.tolist(), strict=True):
                if cause[event] < 0 or finish[rival] > finish[cause[event]]:
                    cause[event] = rival

        carried = np.flatnonzero(self.graph.tensor_bytes[moves.tensor] > 0)
        queued = _previous_of_same(moves.link, carried)
        blame(ints(count + np.flatnonzero(queued >= 0)), count + queued[queued >= 0])
        blame(moves.reader, ints(count + np.arange(len(moves.reader))))
        events, event = [], int(self.finish.argmax())
        while event >= 0:
            events.append(event)
            event = int(cause[event])
        path = ints(events[::-1])
        return path[path < count], path[path >= count] - count


def _previous_of_same(resource: Ints, sequence: np.ndarray) -> Ints:
    """For each item in `sequence`, the one before it on the same resource; -1 for all others."""
    queue, previous = (
        sequence[np.argsort(resource[sequence], kind="stable")],
        np.full(len(resource), -1, np.int32),
    )
    follows = resource[queue[1:]] == resource[queue[:-1]]
    previous[queue[1:][follows]] = queue[:-1][follows]
    return previous


def build_timeline(
    graph: Graph, cluster: Cluster, tables: Tables, assignment: Index, order: Index
) -> Timeline:
    schedule, device = new_schedule(tables), ints(assignment[graph.group_of])
    simulate(tables, assignment, order, schedule)
    owner = np.repeat(np.arange(graph.num_ops), np.diff(tables.input_start))
    slots = np.flatnonzero(np.arange(len(owner)) - tables.input_start[owner] < schedule.received[owner])
    slots = slots[np.argsort(positions(order)[owner[slots]], kind="stable")]
    tensor, reader, finish = ints(schedule.inbox[slots]), ints(owner[slots]), schedule.arrives[slots]
    source, target, size = device[graph.tensor_producer[tensor]], device[reader], graph.tensor_bytes[tensor]
    seconds = (size > 0) * (cluster.latency[source, target] + size / cluster.bandwidth[source, target])
    start = np.maximum(finish - seconds, schedule.finish[graph.tensor_producer[tensor]])
    transfers = Transfers(tensor, reader, source, target, cluster.link_of[source, target], start, finish)
    return Timeline(graph, cluster, ints(order), device, schedule.start, schedule.finish, transfers)
