"""The memory rule: which tasks hold each tensor and each copy of it, and what a device then holds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from laplacer.lowering.copies import Copies
from laplacer.lowering.workspace import Workspace
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, by_row, floats, ints, positions


@dataclass(frozen=True, eq=False)
class Buffers:
    """A row for each tensor on its producer's device, then for each copy, then for each workspace.

    Places are in the plan's order, and the optimizer's update has the place after the last op.
    A tensor lives from its producer through its last local read or its last send, and a send happens at the
    first read of the copy. A copy lives from its first read through its last. A tensor that nothing reads
    lives to the end.
    """

    device: Ints
    nbytes: Floats
    first: Ints
    last: Ints
    last_read: Ints  # on its own device; -1 if there is none

    def on_each(self, devices: int) -> list[Ints]:
        """The rows on each device."""
        starts, rows = by_row(self.device, np.arange(len(self.device)), devices)
        return np.split(rows, starts[1:-1])

    def peaks(self, devices: int) -> Floats:
        """The most bytes that each device holds at once, apart from its resident state."""
        held = (
            levels(self.first[rows], self.last[rows] + 1, self.nbytes[rows]) for rows in self.on_each(devices)
        )
        return floats([level.max() for _, level in held])


def buffers_of(
    graph: Graph, order: Ints, device: Ints, copies: Copies, workspace: Workspace | None = None
) -> Buffers:
    where, stride, update = positions(order), int(device.max()) + 1, len(order)
    tensor = np.concatenate([np.arange(graph.num_tensors), copies.tensor])
    home = np.concatenate([device[graph.tensor_producer], copies.target])
    keys = tensor * stride + home
    read_keys = graph.read_tensor.astype(np.int64) * stride + device[graph.read_op]
    by_key = np.argsort(keys, kind="stable")
    last_read = np.full(len(keys), -1, np.int32)
    np.maximum.at(last_read, by_key[np.searchsorted(keys[by_key], read_keys)], where[graph.read_op])
    last = last_read.copy()
    np.maximum.at(last, copies.tensor, where[copies.reader])
    first = where[np.concatenate([graph.tensor_producer, copies.reader])]
    parts = [(home, graph.tensor_bytes[tensor], first, ints(np.where(last < 0, update, last)), last_read)]
    if workspace:
        ops, holders = map(np.flatnonzero, workspace)
        parts.append((device[ops], workspace.while_running[ops], where[ops], where[ops], where[ops]))
        at_update, unread = (np.full(len(holders), place, np.int32) for place in (update, -1))
        parts.append((device[holders], workspace.at_end[holders], at_update, at_update, unread))
    return Buffers(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def levels(
    born: ArrayLike, gone: ArrayLike, nbytes: Floats, marks: ArrayLike = (0,)
) -> tuple[np.ndarray, Floats]:
    """The moments at which something changes, or that are in `marks`, and the bytes held from each on."""
    moments, moment_of = np.unique(np.concatenate([born, gone, marks]), return_inverse=True)
    changes = np.bincount(moment_of[: 2 * len(nbytes)], np.concatenate([nbytes, -nbytes]), len(moments))
    return moments, floats(np.cumsum(changes))
