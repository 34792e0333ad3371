"""When everything in one plan happens: ops, transfers, memory and the critical path."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.lowering.buffers import Buffers, buffers_of, levels
from laplacer.lowering.copies import Copies
from laplacer.lowering.workspace import workspace_of
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints


@dataclass(frozen=True, eq=False)
class Transfers(Copies):
    """The copies, with their links and times. Zero bytes take no time."""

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
        born, gone, nbytes = (column[self._buffers_on[device]] for column in self._lifetimes)
        times, held = levels(born, gone, nbytes)
        return times[np.isfinite(times)], np.maximum(held[np.isfinite(times)], 0.0) + self._state[device]

    @property
    def peak_memory(self) -> Floats:
        peaks = np.zeros(self.cluster.num_devices)
        for device in np.unique(self.device).tolist():
            peaks[device] = self.memory(device)[1].max()
        return peaks

    @cached_property
    def _state(self) -> Floats:
        return floats(np.bincount(self.device, self.graph.state_bytes, self.cluster.num_devices))

    @cached_property
    def _buffers(self) -> Buffers:
        return buffers_of(
            self.graph, self.order, self.device, self.transfers, workspace_of(self.graph, self.cluster)
        )

    @cached_property
    def _buffers_on(self) -> list[Ints]:
        return self._buffers.on_each(self.cluster.num_devices)

    @cached_property
    def _lifetimes(self) -> tuple[Floats, Floats, Floats]:
        """When each buffer appears and goes, and its size. The times are those of the tasks that hold it."""
        buffers, moves = self._buffers, self.transfers
        gone = np.where(buffers.last_read < 0, -np.inf, self.finish[self.order[buffers.last_read]])
        np.maximum.at(gone, moves.tensor, moves.finish)
        born = np.append(self.start[self.order], self.step_time)[buffers.first]
        born[self.graph.num_tensors :][: len(moves.start)] = moves.start
        return born, np.abs(gone), buffers.nbytes

    def critical_path(self) -> tuple[Ints, Ints]:
        """The ops, and the entries of `transfers`, of one unbroken chain that ends the step.

        It begins with the step, or with an op that had to wait for the host.
        """
        moves, count = self.transfers, self.graph.num_ops
        finish = np.concatenate([self.finish, moves.finish])  # events: ops, then transfers
        cause = np.concatenate(
            [_previous_of_same(self.device, self.order), self.graph.tensor_producer[moves.tensor]]
        )

        def blame(events: Ints, rivals: Ints) -> None:
            """Each event takes the first of its rivals that finish last, if that is later than its cause."""
            ranked = np.lexsort((-finish[rivals], events))
            last = ranked[np.diff(events[ranked], prepend=-1) > 0]
            events, rivals = events[last], rivals[last]
            is_later = (cause[events] < 0) | (finish[rivals] > finish[cause[events]])
            cause[events[is_later]] = rivals[is_later]

        carried = np.flatnonzero(self.graph.tensor_bytes[moves.tensor] > 0)
        queued = _previous_of_same(moves.link, carried)
        blame(ints(count + np.flatnonzero(queued >= 0)), count + queued[queued >= 0])
        blame(moves.reader, ints(count + np.arange(len(moves.reader))))
        cause[:count][self.start > finish[cause[:count]] * (1 + 1e-9)] = -1  # it waited for the host
        events, causes, event = [], cause.tolist(), int(self.finish.argmax())
        while event >= 0:
            events.append(event)
            event = causes[event]
        path = ints(events[::-1])
        return path[path < count], path[path >= count] - count


def _previous_of_same(resource: Ints, sequence: np.ndarray) -> Ints:
    """For each item in `sequence`, the one before it on the same resource; -1 for all others."""
    queue = sequence[np.argsort(resource[sequence], kind="stable")]
    previous = np.full(len(resource), -1, np.int32)
    follows = resource[queue[1:]] == resource[queue[:-1]]
    previous[queue[1:][follows]] = queue[:-1][follows]
    return previous
