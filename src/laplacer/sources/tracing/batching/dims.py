"""What a graph keeps of the analysis: each tensor's batch dimension, and the ops that mix samples."""

from laplacer.problem.op_sizes import NO_BATCH, UNKNOWN_BATCH
from laplacer.sources.tracing.batching.analysis import Analysis, Kind
from laplacer.sources.tracing.batching.batch import Batch
from laplacer.sources.tracing.program import Op, Ref, Value


class BatchDims:
    """Each answer is a dimension, `NO_BATCH` or `UNKNOWN_BATCH`."""

    def __init__(self, batch: Batch | None) -> None:
        # One sample leaves no mark on any shape, so it cannot be followed.
        self._samples = batch.analysis.samples if batch and batch.size > 1 else None
        self._of_value: dict[Value, int] = {}
        self.mixing_ops: set[Op] = set()
        if batch and self._samples:
            analysis, norms = batch.analysis, set(batch.analysis.batch_norms)
            obstacles = {
                each.op for each in batch.obstacles if each.op and each.kind is not Kind.CHANGES_STATE
            }
            backward_norms = (op for op in analysis.program.ops if op.kind == "native_batch_norm_backward")
            self.mixing_ops = obstacles | norms | {op for op in backward_norms if op.follows in norms}
            self._of_value = dict.fromkeys(_lost_values(analysis, obstacles), UNKNOWN_BATCH)
            for value in self._samples.strides:
                axis = self._samples.axis(Ref(value, value.layout))
                self._of_value[value] = axis.dim if axis else UNKNOWN_BATCH

    def of_value(self, value: Value) -> int:
        return self._of_value.get(value, NO_BATCH) if self._samples else UNKNOWN_BATCH

    def of_operands(self, op: Op) -> list[int]:
        """The batch dimension of each of `Op.refs`.

        A broadcast view may have one though its value does not.
        """
        if not self._samples or self._samples.wiring.signatures[op] is None:
            return [UNKNOWN_BATCH for _ in op.refs()]
        dims = []
        for slot in self._samples.wiring.of_op[op]:
            if slot.is_result:
                break
            if len(axes := self._samples.axes(slot)) == 1:
                dims.append(next(iter(axes)).dim)
            else:
                dims.append(UNKNOWN_BATCH if axes or slot.ref.value in self._of_value else NO_BATCH)
        return dims


def _lost_values(analysis: Analysis, obstacles: set[Op]) -> set[Value]:
    """The values in which no samples were found, but which may grow with the batch all the same.

    The search for samples can stop at an obstacle. So these are all values that are connected to one through
    other such values.
    """
    if not obstacles:
        return set()
    samples, lost = analysis.samples, set[Value]()
    known = _of_fixed_size(analysis) | samples.strides.keys()
    pending, visited = list(obstacles), set(obstacles)
    while pending:
        op = pending.pop()
        for value in {*op.reads(), *op.outputs()} - known - lost:
            lost.add(value)
            users = {value.producer or op, *(slot.op for slot in samples.wiring.of_value.get(value, ()))}
            pending += users - visited
            visited |= users
    return lost


def _of_fixed_size(analysis: Analysis) -> set[Value]:
    """State, what is made of state alone without growing (such as a cast), weight gradients and scalars."""
    ops = analysis.program.ops
    fixed = {value for op in ops for value in op.state()}
    for op in ops:
        if (reads := op.reads()) and fixed.issuperset(reads):
            largest = max(value.layout.numel for value in reads)
            fixed.update(value for value in op.outputs() if value.layout.numel <= largest)
    gradients = {
        term.value for op in ops for _, term in op.gradients if term.layout.numel == term.value.layout.numel
    }
    return fixed | gradients | {value for op in ops for value in op.outputs() if not value.layout.shape}
