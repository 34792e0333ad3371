"""Whether a program, run on parts of its batch, can give the result of the whole."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from laplacer.sources.tracing.batching import linearity
from laplacer.sources.tracing.batching.labels import can_count_labels, counts_labels
from laplacer.sources.tracing.batching.positions import given_positions
from laplacer.sources.tracing.batching.samples import Axis, Samples, Slot
from laplacer.sources.tracing.batching.signatures import Signature
from laplacer.sources.tracing.program import INPUT, Op, Program, Ref, Value

_HEAVY = ("mm", "addmm", "bmm", "baddbmm", "convolution", "attention")


class Kind(Enum):
    """Why a split may change the result."""

    MIXES = "op {!r} combines different samples"
    NEEDS_TOTAL = "op {!r} needs a figure for the whole batch, which no part has"
    BY_POSITION = "op {!r} tells samples apart by their position in the batch"
    UNKNOWN = "op {!r} is not known to keep the samples apart"
    CHANGES_STATE = "`forward` changes {}, and would do so once for each part"
    # With these, a part is no smaller batch of the same kind.
    POINTS_INTO = "{} holds positions along the batch, as the edges of a graph do"
    PAIRS = "{} has an entry for each pair of samples"
    PER_SAMPLE = "{} may have an entry for each sample, and cannot be cut with the batch"
    OUTPUT = "an output of shape {} cannot be put together from the parts"


MEANINGLESS = (Kind.POINTS_INTO, Kind.PAIRS, Kind.PER_SAMPLE, Kind.OUTPUT)


class Obstacle(NamedTuple):
    kind: Kind
    subject: object
    op: Op | None = None

    def __str__(self) -> str:
        return self.kind.value.format(self.subject)


def known_beforehand(program: Program) -> set[Value]:
    """What light ops make of the inputs and of fixed buffers alone, such as a mask's sum."""
    changed = {value for op in program.ops for value in op.changes}
    known = {value for value in program.state if not value.is_parameter and value not in changed}
    for op in program.ops:
        if op.kind not in _HEAVY and not op.is_random and not op.changes and known.issuperset(op.reads()):
            known.update(op.outputs())
    return known


class Analysis:
    """Each value holds rows that the parts share out, or is a sum over the parts, or is the same in all.

    The split is exact if no op mixes rows, and sums pass through linear ops alone. A sum that needs
    only the inputs, as a denominator usually does, is taken over the whole batch before the step.
    """

    def __init__(self, samples: Samples, known: set[Value]) -> None:
        self.samples, self.program, self._known = samples, samples.wiring.program, known
        self.sums: set[Value] = set()
        self.beforehand: set[Op] = set()
        self.batch_norms: list[Op] = []  # these take their statistics from the part alone
        self.obstacles = [obstacle for op in self.program.ops for obstacle in self._visit(op)]
        self.obstacles += self._at_the_ends()

    def has_rows(self, op: Op) -> bool:
        return any(map(self.samples.axes, self.samples.wiring.of_op[op]))

    def constant_terms(self, op: Op) -> list[tuple[int, Any]]:
        """What the op adds to a sum although it is the same in all parts. Each part adds its share of it."""
        if "backward" in op.kind or self.sums.isdisjoint(op.outputs()):
            return []
        rows = {id(slot.ref) for slot in self.samples.wiring.of_op[op] if self.samples.axes(slot)}
        found = linearity.constant_terms(op, lambda item: self._is_sum(item) or id(item) in rows)
        # Where the op itself sums the rows, all but its first operand are added once for each row.
        return [(position, item) for position, item in found if not (rows and position)]

    def _is_sum(self, item: Any) -> bool:
        return isinstance(item, Ref) and item.value in self.sums

    def _visit(self, op: Op) -> Iterator[Obstacle]:
        has_rows = self.has_rows(op) or op in self.samples.by_position
        reduced = [value for value in op.outputs() if value not in self.samples.strides]
        if op.kind == INPUT:
            return
        if op.routes and op.kind == "histc":  # each part counts the tokens of its own experts
            return
        if has_rows and reduced == op.outputs() and reduced and self._known.issuperset(reduced):
            self.beforehand.add(op)
            return
        yield from self._state_changes(op)
        if has_rows:
            yield from self._mixing(op)
        reads_sums = not self.sums.isdisjoint(op.reads())
        if reads_sums and (has_rows or not self._passes_sums(op)):
            yield Obstacle(Kind.NEEDS_TOTAL, op.name, op)
        if op.kind == "native_batch_norm":
            if has_rows and op.args[5] and not self._is_by_channel(op):
                self.batch_norms.append(op)
        elif has_rows and op.kind.startswith("nll") and op.kind.endswith("forward"):
            self.sums.update(set(reduced).intersection(op.results[:1]))
            if counts_labels(op) and not can_count_labels(op, self._known):
                yield Obstacle(Kind.NEEDS_TOTAL, op.name, op)
        elif has_rows or reads_sums:
            self.sums.update(reduced)
            if not all(_can_be_shared(item) for _, item in self.constant_terms(op)):
                yield Obstacle(Kind.NEEDS_TOTAL, op.name, op)

    def _passes_sums(self, op: Op) -> bool:
        if not self.sums.isdisjoint(op.needs):  # a sum that Python uses as a number
            return False
        # A product into a part of a tensor would leave the rest of that tensor no sum.
        written = [ref for ref in op.refs() if ref.value in op.rewrites] if op.kind == "mul_" else []
        return all(ref.is_whole or self._is_sum(ref) for ref in written) and linearity.is_linear(
            op, self._is_sum
        )

    def _is_by_channel(self, op: Op) -> bool:
        return any(axis.dim == 1 for axis in self.samples.axes(self.samples.wiring.of_op[op][0]))

    def _state_changes(self, op: Op) -> Iterator[Obstacle]:
        for value in () if op.kind == "native_batch_norm" else op.changes:
            if not value.name.endswith("num_batches_tracked"):
                yield Obstacle(Kind.CHANGES_STATE, value.name, op)

    def _mixing(self, op: Op) -> Iterator[Obstacle]:
        signature = self.samples.wiring.signatures[op]
        if signature is None:
            yield Obstacle(Kind.UNKNOWN, op.name, op)
            return
        if op in self.samples.by_position:
            yield Obstacle(Kind.BY_POSITION, op.name, op)
        if op.routes:
            return
        held = [(slot, axis) for slot in self.samples.wiring.of_op[op] for axis in self.samples.axes(slot)]
        yield from filter(None, (self._obstacle_at(slot, axis, signature) for slot, axis in held))
        if len({slot.label(axis.dim) for slot, axis in held}) > 1:  # every sample meets every other
            yield Obstacle(Kind.MIXES, op.name, op)

    def _obstacle_at(self, slot: Slot, axis: Axis, signature: Signature) -> Obstacle | None:
        """The obstacle, if any, at one dimension that holds the batch."""
        op, label = slot.op, slot.label(axis.dim)
        if slot.ref.value.is_state and slot.ref.layout.stride[axis.dim]:
            return _rows_in_state(slot)
        if label in signature.indexed:
            if given := given_positions(signature.indexed[label], self._known):
                return Obstacle(Kind.POINTS_INTO, given.name, op)
            return Obstacle(Kind.BY_POSITION, op.name, op)
        is_stacked = label is None and slot.is_result
        if is_stacked or _counts_samples(slot, signature.ranges, self.samples):
            return Obstacle(Kind.BY_POSITION, op.name, op)
        if label is None or label in signature.mixed or len(self.samples.axes(slot)) > 1:
            return Obstacle(Kind.MIXES, op.name, op)
        return None

    def _at_the_ends(self) -> Iterator[Obstacle]:
        strides = self.samples.strides
        for name, op in self.program.inputs.items():
            for value in filter(strides.__contains__, op.outputs()):
                if len(strides[value]) > 1:
                    yield Obstacle(Kind.PAIRS, f"input {name!r}")
        for ref in self.program.outputs:
            if isinstance(ref, Ref) and ref.value in strides:
                if self.samples.axis(ref) is None:
                    yield Obstacle(Kind.OUTPUT, ref.layout.shape)
                elif (maker := ref.value.producer) and maker.kind == "arange":
                    yield Obstacle(Kind.BY_POSITION, maker.name, maker)
        for op in self.program.ops:
            for _, term in op.gradients:
                if term.value in strides:
                    yield Obstacle(Kind.BY_POSITION, op.name, op)


def _can_be_shared(item: Any) -> bool:
    """Whether each part can add its fraction of this term. With an integer tensor, it cannot."""
    if isinstance(item, Ref):
        return item.layout.dtype.is_floating_point or item.layout.dtype.is_complex
    return isinstance(item, int | float)


def _counts_samples(slot: Slot, ranges: list[Ref], samples: Samples) -> bool:
    """Whether the op reads `arange(batch size)` for more than to go through the samples one by one."""
    value = slot.ref.value
    is_count = value in samples.strides and value.producer is not None and value.producer.kind == "arange"
    return is_count and not slot.is_result and not any(slot.ref is ref for ref in ranges)


def _rows_in_state(slot: Slot) -> Obstacle:
    """The obstacle where state has the batch's rows.

    A part of a buffer, or a tensor that `forward` builds from Python's numbers, may fit any batch.
    """
    value = slot.ref.value
    if value.names and slot.ref.layout.numel >= value.layout.numel:
        return Obstacle(Kind.PER_SAMPLE, value.names[0], slot.op)
    return Obstacle(Kind.BY_POSITION, slot.op.name, slot.op)
