"""The program for a part of the batch: the whole batch's own ops, on fewer rows.

Python's numbers stay those of the whole batch, so `loss.sum() / len(x)` divides by the right one.
The parts' sums, and so their losses and gradients, add up to the whole's.
"""

from dataclasses import replace
from typing import Any

from laplacer.sources.tracing.aten_calls import aten
from laplacer.sources.tracing.batching import linearity
from laplacer.sources.tracing.batching.analysis import Analysis
from laplacer.sources.tracing.batching.labels import counts_labels, label_count, weigh_by_labels
from laplacer.sources.tracing.batching.samples import Axis
from laplacer.sources.tracing.program import INPUT, Formula, Op, Program, Ref, TensorLayout, Value

_SHAPES = ("size", "input_size", "input_sizes")  # arguments that give the result's shape


def part_of(analysis: Analysis, rows: int) -> tuple[Program, dict[Value, Value]]:
    """The program for `rows` samples of an exact split.

    It also returns the totals that the part is given, each with the whole batch's value for it.
    """
    part = _Part(analysis, rows)
    whole = analysis.program
    for op in whole.ops:
        part.add(op)
    inputs = {name: part.ops_for[op] for name, op in whole.inputs.items()}
    outputs = [part.ref(leaf) if isinstance(leaf, Ref) else leaf for leaf in whole.outputs]
    return replace(whole, ops=part.ops, inputs=inputs, outputs=outputs), part.given


class _Part:
    def __init__(self, analysis: Analysis, rows: int) -> None:
        self.analysis, self.samples = analysis, analysis.samples
        self.rows, self.share = rows, rows / analysis.samples.size
        self.ops: list[Op] = []
        self.ops_for: dict[Any, Op] = {}
        self.given: dict[Value, Value] = {}
        self._values: dict[Value, Value] = {}

    def add(self, whole: Op) -> None:
        op = self.ops_for[whole] = replace(whole, after=[self.ops_for[each] for each in whole.after])
        op.replays = self.ops_for.get(whole.replays)
        op.has_rows = self.analysis.has_rows(whole)
        if whole in self.analysis.beforehand:
            self._give(op, whole)
        else:
            self._translate(op, whole)
        if op.has_rows and linearity.averages(whole) and "backward" in op.kind:
            op.args = (self._shared(op, op.args[0]), *op.args[1:])
        place = len(self.ops)
        self.ops.append(op)
        if op.has_rows and op.kind != INPUT:
            self._weigh_means(op, whole)
        op.gradients = []
        for weight, term in whole.gradients:
            own = self.ref(term) if term.value in self.analysis.sums else self._shared(op, self.ref(term))
            maker = own.value.producer
            (maker if maker and maker in self.ops[place:] else op).gradients.append((weight, own))

    def _give(self, op: Op, whole: Op) -> None:
        op.kind, op.function, op.args, op.kwargs, op.rewrites, op.needs = INPUT, None, (), {}, {}, []
        op.results = [self._new(value, op) for value in whole.outputs()]
        self.given |= {self._values[value]: value for value in whole.outputs()}
        op.has_rows = False

    def _translate(self, op: Op, whole: Op) -> None:
        slots = [slot for slot in self.samples.wiring.of_op[whole] if not slot.is_result]
        axes = {id(slot.ref): axis for slot in slots for axis in self.samples.axes(slot)}
        constants = self.analysis.constant_terms(whole)
        written = {old: self._value(old) for old in whole.rewrites}

        def translated(position: int, item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(translated(position, each) for each in item)
            if isinstance(item, Formula):
                return Formula(item.expression, {symbol: self._value(v) for symbol, v in item.items.items()})
            own = self.ref(item, axes.get(id(item))) if isinstance(item, Ref) else item
            if any(position == at and item is term for at, term in constants):
                own = self._shared(op, own)
                if not position and isinstance(item, Ref) and item.value in written:
                    written[item.value] = own.value
            return own

        op.args = tuple(translated(position, item) for position, item in enumerate(whole.args))
        op.kwargs = {name: translated(-1, item) for name, item in whole.kwargs.items()}
        op.needs = list(map(self._value, whole.needs))
        op.results = [value and self._new(value, op) for value in whole.results]
        op.rewrites = {written[old]: self._new(new, op) for old, new in whole.rewrites.items()}
        if op.has_rows and op.function:
            self._resize_arguments(op, whole)

    def _resize_arguments(self, op: Op, whole: Op) -> None:
        """Change the arguments that give the batch's size as a number, such as a shape."""
        named, changed = whole.arguments(), dict[str, Any]()
        if op.kind.startswith("native_group_norm"):
            changed["N"] = op.args[0].layout.shape[0]
        if op.results and (own := op.results[0]) and (made := whole.results[0]):
            shape = own.layout.shape
            changed |= {
                name: shape
                for name in _SHAPES
                if named.get(name) in (list(made.layout.shape), made.layout.shape)
            }
            if op.kind.endswith("empty_strided"):
                changed["stride"] = own.layout.stride
            elif op.kind.endswith("_like"):
                changed["self"] = own.layout._replace(dtype=op.args[0].dtype)
            elif op.kind == "arange":
                changed["end"] = shape[0]
            elif op.kind == "repeat":
                source = op.args[0].layout.shape
                source = (1,) * (len(shape) - len(source)) + source
                changed["repeats"] = [size // max(each, 1) for size, each in zip(shape, source, strict=True)]
            elif op.kind == "slice_backward" and shape[named["dim"]] != made.layout.shape[named["dim"]]:
                axis = self.samples.axis(Ref(made, made.layout))
                assert axis
                start = range(made.layout.shape[axis.dim])[named["start"] : named["end"]].start
                changed["start"] = self._moved(start, axis.run)
                changed["end"] = changed["start"] + op.args[0].layout.shape[axis.dim] * named["step"]
        op.args = tuple(changed.get(name, item) for name, item in zip(named, op.args, strict=False))
        op.kwargs = {name: changed.get(name, item) for name, item in op.kwargs.items()}

    def _weigh_means(self, op: Op, whole: Op) -> None:
        mean = whole.results[0] if whole.results else None
        if counts_labels(whole):
            count = whole.results[1]
            op.results[1] = own = Value(TensorLayout((), (), op.args[0].layout.dtype), op)
            total = self._insert(op, INPUT, None, (), own.layout)
            self.given[total] = label_count(whole)
            self._values |= {count: total} if count else {}
            if mean:
                parts = [Ref(value, value.layout) for value in (self._values[mean], own, total)]
                self._values[mean] = self._insert(op, "mul", weigh_by_labels, tuple(parts), mean.layout)
        elif mean and mean in self.analysis.sums and linearity.averages(whole) and "backward" not in op.kind:
            self._values[mean] = self._shared(op, Ref(self._values[mean], mean.layout)).value

    def _shared(self, beside: Op, item: Any) -> Any:
        """This part's share of a number or a tensor."""
        if not isinstance(item, Ref):
            return item * self.share
        layout = item.value.layout
        value = self._insert(beside, "mul", aten.mul.Tensor, (Ref(item.value, layout), self.share), layout)
        return replace(item, value=value)

    def _insert(
        self, beside: Op, kind: str, function: Any, args: tuple[Any, ...], layout: TensorLayout
    ) -> Value:
        op = Op(kind, function, args, backward=beside.backward, module=beside.module, group=beside.group)
        op.name, op.after = f"{beside.name} (a part's share)", list(beside.after)
        op.results.append(value := Value(layout, op))
        self.ops.append(op)
        return value

    def _value(self, whole: Value) -> Value:
        return whole if whole.is_state else self._values[whole]

    def _new(self, whole: Value, producer: Op) -> Value:
        layout = self._view(Ref(whole, whole.layout), None)[0]
        value = self._values[whole] = Value(layout, producer)
        return value

    def ref(self, whole: Ref, axis: Axis | None = None) -> Ref:
        return Ref(self._value(whole.value), *self._view(whole, axis))

    def _view(self, whole: Ref, axis: Axis | None) -> tuple[TensorLayout, int]:
        """A view's layout and offset in this part.

        `axis` is needed if one value is broadcast to all samples.
        """
        (shape, strides, dtype), offset = whole.layout, whole.offset
        if axis := axis or self.samples.axis(whole):
            shape = tuple(self._resized(size) if dim == axis.dim else size for dim, size in enumerate(shape))
        for stride in self.samples.strides.get(whole.value, ()):
            period = stride * self.samples.size
            strides = tuple(step if step % period else self._resized(step) for step in strides)
            offset = self._moved(offset, stride)
        return TensorLayout(shape, strides, dtype), offset

    def _moved(self, offset: int, stride: int) -> int:
        """An offset into the first sample of some copy of the batch, where samples are `stride` apart."""
        within = offset % (stride * self.samples.size)
        return self._resized(offset - within) + within

    def _resized(self, size: int) -> int:
        return size // self.samples.size * self.rows
