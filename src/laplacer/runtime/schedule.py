"""From tasks to instructions: when each copy starts, and when each tensor is let go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from laplacer.lowering.buffers import levels
from laplacer.problem.arrays import Ints
from laplacer.runtime.tasks import CallTasks
from laplacer.sources.tracing.program import INPUT, Op, Value


class Copy(NamedTuple):
    """One tensor's way from one device to another. `number` is the same on all ranks."""

    value: Value
    microbatch: int
    source: int
    target: int
    number: int


class Compute(NamedTuple):
    """Run one op of one micro-batch, and then free the values in `drops`."""

    device: int
    op: Op
    microbatch: int
    reuses: list[Value]  # nothing else needs these, so an in-place op may write into them
    drops: list[Value]
    completes: list[Value]  # the weights whose gradient is final after this


class Transfer(NamedTuple):
    """One device's step in a copy.

    The source does `send` and perhaps `settle`. The target does `expect`, and then `receive`.
    """

    device: int
    action: str
    copy: Copy
    drops: bool = False


class Reduce(NamedTuple):
    """All-reduce the next bytes of the device's final gradients."""

    device: int
    nbytes: int


Instruction = Compute | Transfer | Reduce


def schedule(call: CallTasks, room: Sequence[float]) -> list[Instruction]:
    """The instructions of all devices, in one list. `room` is each one's memory beyond its resident state."""
    tasks, buffers, tensors = call.tasks, call.tasks.buffers, len(call.values)
    before, sent_away = _transfers(call, room)
    after = defaultdict[int, list[Reduce]](list)
    for op, device, nbytes in zip(*(column.tolist() for column in astuple(tasks.collectives)), strict=True):
        after[op].append(Reduce(device, int(nbytes)))
    last_reads = defaultdict[int, list[Value]](list)
    for row, tensor in enumerate([*range(tensors), *tasks.copies.tensor.tolist()]):
        value, _ = call.values[tensor]
        if row >= tensors or not (value in call.returned or tensor in sent_away):
            last_reads[int(buffers.last_read[row])].append(value)
    needed, copied = set(call.values), {call.values[tensor] for tensor in tasks.copies.tensor.tolist()}
    instructions: list[Instruction] = []
    for here, (op, part, device) in enumerate(call.ops):
        drops = last_reads[here] + [value for value in op.outputs() if (value, part) not in needed]
        # An input is the caller's, and a copy may still be on its way.
        reuses = [
            value
            for value in drops
            if value in op.rewrites and (value, part) not in copied and value.producer.kind != INPUT  # type: ignore[union-attr]
        ]
        compute = Compute(device, op, part, reuses, drops, call.final_gradients.get(here, []))
        instructions += *before[here], compute, *after[here]
    return instructions


class _Spare:
    """A device's spare bytes along the order. They are kept only at the places where they can change."""

    def __init__(self, room: float, held: Sequence[np.ndarray], marks: Ints) -> None:
        first, end, nbytes = held
        self.places, level = levels(first, end, nbytes, np.append(marks, 0))
        self.spare = room - level

    def take_early(self, nbytes: int, earliest: int, needed_at: int) -> int:
        """Reserve the bytes from as near `earliest` as there is room. Returns the place where that is."""
        first, end = np.searchsorted(self.places, [earliest, needed_at])
        first += 1 + np.flatnonzero(self.spare[first:end] < nbytes).max(initial=-1)
        self.spare[first:end] -= nbytes
        return int(self.places[first])

    def take_to_the_end(self, nbytes: int, start: int) -> bool:
        """Reserve the bytes from `start` on, if there is room. Returns whether there was."""
        rest = self.spare[np.searchsorted(self.places, start) :]
        if has_room := bool(rest.min() >= nbytes):
            rest -= nbytes
        return has_room


def _spare_memory(call: CallTasks, room: Sequence[float]) -> list[_Spare]:
    """Each device's spare bytes if every copy is made at its first read.

    A result that nothing needs is held only while its op runs.
    """
    buffers, copies, needed = call.tasks.buffers, call.tasks.copies, set(call.values)
    unneeded = [
        sum(v.layout.nbytes for v in op.outputs() if (v, part) not in needed) for op, part, _ in call.ops
    ]
    places, earliest = call.tasks.order, buffers.first[copies.tensor] + 1
    held = (
        np.append(buffers.first, places),
        np.append(buffers.last, places) + 1,
        np.append(buffers.nbytes, unneeded),
    )
    owners, marks = np.append(buffers.device, call.tasks.device), np.append(earliest, copies.reader)
    marked = np.append(copies.target, copies.source)
    return [
        _Spare(bytes_, [column[owners == device] for column in held], marks[marked == device])
        for device, bytes_ in enumerate(room)
    ]


def _transfers(call: CallTasks, room: Sequence[float]) -> tuple[dict[int, list[Transfer]], set[int]]:
    """What to do before each op, and the tensors that leave their device with their last send.

    A copy starts as soon as its producer and the link's earlier copies have been issued, unless the
    target has no room for it yet. At the latest it starts at its first read, as the plan counts it.
    """
    buffers, spare = call.tasks.buffers, _spare_memory(call, room)
    link_busy, started = dict[tuple[int, int], int](), []
    columns = (column.tolist() for column in astuple(call.tasks.copies))
    for number, (tensor, reader, source, target) in enumerate(zip(*columns, strict=True)):
        value, part = call.values[tensor]
        copy = Copy(value, part, source, target, number)
        earliest = max(int(buffers.first[tensor]) + 1, link_busy.get((source, target), 0))
        link_busy[source, target] = spare[target].take_early(value.layout.nbytes, earliest, reader)
        started.append((link_busy[source, target], reader, tensor, copy))
    last_send = {tensor: copy for _, _, tensor, copy in sorted(started, key=itemgetter(0))}
    before, sent_away = defaultdict[int, list[Transfer]](list), set()
    for start, reader, tensor, copy in started:
        is_read_later = copy.value in call.returned or buffers.last_read[tensor] >= start
        if drops := last_send[tensor] is copy and not is_read_later:
            sent_away.add(tensor)
        before[start] += [Transfer(copy.source, "send", copy, drops), Transfer(copy.target, "expect", copy)]
        before[reader].append(Transfer(copy.target, "receive", copy))
        # Waiting for a send to end can stall the source, so it does so only when it needs the memory.
        if not spare[copy.source].take_to_the_end(copy.value.layout.nbytes, reader):
            before[reader].append(Transfer(copy.source, "settle", copy))
    return before, sent_away
