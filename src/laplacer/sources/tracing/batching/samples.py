"""Following the samples of a batch through a program, from op to op in both directions."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from laplacer.sources.tracing.batching.signatures import Labels, Signature, signature
from laplacer.sources.tracing.program import Op, Program, Ref, Value


class Axis(NamedTuple):
    """Entry `i` along `dim` belongs to sample `i // run % batch size`.

    So batch and length flattened into one have the length as their `run`, and `cat([x, y])` has 1.
    """

    dim: int
    run: int = 1


class Slot(NamedTuple):
    """One tensor that an op reads or makes."""

    op: Op
    ref: Ref
    labels: Labels
    is_result: bool

    def label(self, dim: int) -> Hashable:
        return self.labels[dim] if dim < len(self.labels) else None


class Wiring:
    """A program's slots by op and by value, worked out once for all the dimensions that are tried."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.signatures: dict[Op, Signature | None] = {}
        self.of_op: dict[Op, list[Slot]] = {}
        self.of_value: dict[Value, list[Slot]] = defaultdict(list)
        # A tensor before and after a write in place, or random numbers and a checkpoint's repeat of them.
        self.versions: dict[Value, list[Value]] = defaultdict(list)
        for op in program.ops:
            found = self.signatures[op] = signature(op)
            slots = self.of_op[op] = list(_slots(op, found))
            for slot in slots:
                self.of_value[slot.ref.value].append(slot)
            redrawn = zip(op.replays.results, op.results, strict=False) if op.replays else ()
            for old, new in (*op.rewrites.items(), *redrawn):
                if old and new and old.layout == new.layout:
                    self.versions[old].append(new)
                    self.versions[new].append(old)


def _slots(op: Op, found: Signature | None) -> Iterable[Slot]:
    """The op's slots. Without a signature, first dimensions are taken to go together, as a guess."""
    for index, ref in enumerate(op.refs()):
        yield Slot(op, ref, found.operands[index] if found else [ref.layout.shape[:1]], False)
    for index, value in enumerate(op.results):
        if value:
            labels = found.results[index] if found else [value.layout.shape[:1]]
            yield Slot(op, Ref(value, value.layout), labels, True)


class Samples:
    """Where the samples lie in each value and slot, if they lie along these dimensions of the inputs."""

    def __init__(self, wiring: Wiring, size: int, seeds: Iterable[tuple[Value, Axis]]) -> None:
        self.wiring, self.size = wiring, size
        # The entry at offset `o` of a value's memory belongs to sample `o // stride % size`.
        self.strides: dict[Value, set[int]] = {}
        self.by_position: set[Op] = set()  # these see only some of the samples, or see them out of step
        self._axes: dict[int, set[Axis]] = {}  # by the slot's identity
        self._pending: list[tuple[Slot, Axis]] = []
        for value, axis in seeds:
            self._mark_value(value, value.layout.stride[axis.dim] * axis.run)
        while self._pending:
            self._spread(*self._pending.pop())

    def axes(self, slot: Slot) -> set[Axis]:
        return self._axes.get(id(slot), set())

    def axis(self, ref: Ref) -> Axis | None:
        """The batch's axis in a view, or `None` unless the view's value holds the batch exactly once."""
        strides = self.strides.get(ref.value, ())
        return self._locate(ref, *strides) if len(strides) == 1 else None

    def _locate(self, ref: Ref, stride: int) -> Axis | None:
        """The axis along which the view holds all the samples in their order, or `None` if there is none."""
        period, found, reach = stride * self.size, None, ref.offset % (stride * self.size)
        for dim, (length, step) in enumerate(zip(ref.layout.shape, ref.layout.stride, strict=True)):
            if length == 1 or step % period == 0:
                continue
            if found is None and stride % step == 0 and length * step % period == 0:
                found, length = Axis(dim, stride // step), stride // step
            reach += (length - 1) * step
        return found if reach < stride else None

    def _mark_value(self, first: Value, stride: int) -> None:
        values = [first]
        while values:
            known = self.strides.setdefault(value := values.pop(), set())
            if stride in known:
                continue
            known.add(stride)
            values += self.wiring.versions.get(value, ())
            for slot in () if value.is_state else self.wiring.of_value.get(value, ()):
                if axis := self._locate(slot.ref, stride):
                    self._mark_slot(slot, axis)
                else:
                    self.by_position.add(slot.op)

    def _mark_slot(self, slot: Slot, axis: Axis) -> None:
        known = self._axes.setdefault(id(slot), set())
        if axis not in known:
            known.add(axis)
            self._pending.append((slot, axis))

    def _spread(self, slot: Slot, axis: Axis) -> None:
        if step := slot.ref.layout.stride[axis.dim]:  # else one value is broadcast to all the samples
            if self._locate(slot.ref, step * axis.run) == axis:
                self._mark_value(slot.ref.value, step * axis.run)
            else:
                self.by_position.add(slot.op)
        if (label := slot.label(axis.dim)) is None:
            return
        rule = self.wiring.signatures[slot.op]
        spacing = rule.spacing.get(label, 1) if rule else 1
        for other in self.wiring.of_op[slot.op]:
            run, rest = divmod(axis.run * spacing**other.is_result, spacing**slot.is_result)
            for dim, (own, length) in enumerate(zip(other.labels, other.ref.layout.shape, strict=False)):
                if own != label:
                    continue
                is_copied = slot.op.kind == "repeat" and length and run % length == 0  # once for each sample
                if length and not rest and length % (run * self.size) == 0:
                    self._mark_slot(other, Axis(dim, run))
                elif not is_copied:
                    self.by_position.add(slot.op)
