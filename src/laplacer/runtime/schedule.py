"""From ordered tasks to instructions: when each copy starts, and when each tensor is let go."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from laplacer.problem.arrays import Floats
from laplacer.runtime.tasks import Task
from laplacer.sources.tracing.program import INPUT, Op, Program, Value


class Copy(NamedTuple):
    value: Value
    microbatch: int
    source: int
    target: int
    number: int


class Run(NamedTuple):
    device: int
    op: Op
    microbatch: int
    reuses: list[Value]  # nothing else needs these, so an in-place op may write into them
    drops: list[Value]
    completes: list[Value]  # the weights whose gradient is final after this


class Transfer(NamedTuple):
    """The source does `send` and perhaps `settle`; the target does `expect`, then `receive`."""

    device: int
    action: str
    copy: Copy
    drops: bool = False


Instruction = Run | Transfer


@dataclass
class _Life:
    """One value in one micro-batch: its home, and its first and last read on each device."""

    home: int
    born: int
    kept: bool
    reads: dict[int, list[int]] = field(default_factory=dict)

    def spans(self, end: int) -> dict[int, tuple[int, int]]:
        """As the stream model counts memory."""
        spans = {device: (at[0], at[-1]) for device, at in self.reads.items() if device != self.home}
        uses = [self.born, *self.reads.get(self.home, ()), *(first for first, _ in spans.values())]
        return spans | {self.home: (self.born, end if self.kept else max(uses))}


def schedule(programs: Sequence[Program], tasks: Sequence[Task], room: Sequence[float]) -> list[Instruction]:
    """One list for all devices. `room` is each device's memory beyond its resident state."""
    lives = _lives(programs, tasks)
    before = _transfers(lives, len(tasks), room)
    last_term = {weight.key: index for index, task in enumerate(tasks) for weight, _ in task.op.gradients}
    last_send = {(t.copy.value, t.copy.microbatch): at for at, ts in enumerate(before) for t in ts if t.drops}
    instructions: list[Instruction] = []
    for index, (op, part, device) in enumerate(tasks):
        instructions += before[index]
        drops, reuses = [], []
        for value in (*op.reads(), *op.outputs()):
            life = lives.get((value, part))
            if life is None or life.reads.get(device, [life.born])[-1] != index:
                continue
            if device != life.home or not (life.kept or (value, part) in last_send):
                drops.append(value)
                if value in op.rewrites and life.reads.keys() == {life.home}:
                    reuses += [value] if tasks[life.born].op.kind != INPUT else []
        completes = list({weight: None for weight, _ in op.gradients if last_term[weight.key] == index})
        instructions.append(Run(device, op, part, reuses, drops, completes))
    return instructions


def peak_bytes(programs: Sequence[Program], tasks: Sequence[Task], devices: int) -> Floats:
    """Beyond the resident state. As in a plan, a result that goes straight into `.grad` does not count."""
    lives = {key: life for key, life in _lives(programs, tasks).items() if life.reads or life.kept}
    return _held(lives, devices, len(tasks)).max(axis=1)


def _lives(programs: Sequence[Program], tasks: Sequence[Task]) -> dict[tuple[Value, int], _Life]:
    lives, returned = {}, {value for program in programs for value in program.returned()}
    for index, (op, part, device) in enumerate(tasks):
        for value in op.outputs():
            lives[value, part] = _Life(device, index, value in returned)
        for value in op.reads():
            if not value.is_state:
                lives[value, part].reads.setdefault(device, []).append(index)
    return lives


def _held(lives: dict[tuple[Value, int], _Life], devices: int, count: int) -> Floats:
    """The bytes on each device during each task, with every copy made at its first read."""
    change = np.zeros((devices, count + 1))
    for (value, _), life in lives.items():
        for device, (first, last) in life.spans(count - 1).items():
            change[device, [first, last + 1]] += value.layout.nbytes, -value.layout.nbytes
    return change.cumsum(axis=1)


def _transfers(
    lives: dict[tuple[Value, int], _Life], count: int, room: Sequence[float]
) -> list[list[Transfer]]:
    """What to do before each task.

    A copy starts as soon as its producer and the link's earlier copies have been issued, unless the
    target has no room for it yet. At the latest it starts at its first read, as the plan counts it.
    """
    wanted = [
        (at[0], life.born, value, part, device)
        for (value, part), life in lives.items()
        for device, at in life.reads.items()
        if device != life.home
    ]
    spare = np.array(room)[:, None] - _held(lives, len(room), count)
    before: list[list[Transfer]] = [[] for _ in range(count)]
    link_busy: dict[tuple[int, int], int] = {}
    copies = []
    for number, (first, born, value, part, target) in enumerate(sorted(wanted, key=lambda w: w[:2])):
        copy, size = Copy(value, part, lives[value, part].home, target, number), value.layout.nbytes
        start = max(born + 1, link_busy.get((copy.source, target), 0))
        start += 1 + int(np.flatnonzero(spare[target, start:first] < size).max(initial=-1))
        spare[target, start:first] -= size
        link_busy[copy.source, target] = start
        copies.append((start, first, copy))
    final = {(copy.value, copy.microbatch): copy for *_, copy in sorted(copies, key=lambda c: c[0])}
    for start, first, copy in copies:
        life = lives[copy.value, copy.microbatch]
        read_later = life.kept or life.reads.get(life.home, [0])[-1] >= start
        drops = final[copy.value, copy.microbatch] is copy and not read_later
        before[start] += [Transfer(copy.source, "send", copy, drops), Transfer(copy.target, "expect", copy)]
        before[first].append(Transfer(copy.target, "receive", copy))
        # Waiting for a send to end can stall the source, so it does so only when it needs the memory.
        if spare[copy.source, first:].min() < copy.value.layout.nbytes:
            before[first].append(Transfer(copy.source, "settle", copy))
        else:
            spare[copy.source, first:] -= copy.value.layout.nbytes
    return before
