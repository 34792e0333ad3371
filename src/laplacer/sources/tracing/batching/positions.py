"""Inputs that refer to rows of the batch by number, which no longer holds once the batch is cut."""

from collections.abc import Iterator

from laplacer.sources.tracing.batching.samples import Samples
from laplacer.sources.tracing.program import INPUT, Op, Ref, Value

# These find positions among whatever rows they are given.
_FINDERS = (
    "sort",
    "topk",
    "argmax",
    "argmin",
    "max",
    "min",
    "cumsum",
    "multinomial",
    "searchsorted",
    "histc",
)
_POOLS = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put")


def given_positions(index: Ref, known: set[Value]) -> Value | None:
    """The input or state that an index was read from. `None` if the model works the positions out itself."""
    values, seen = [index.value], set()
    while values:
        value = values.pop()
        maker = value.producer
        if maker is None or maker.kind == INPUT:
            return value
        if value not in seen and value in known and maker.kind not in _FINDERS and not _counts_rows(maker):
            seen.add(value)
            values += maker.reads()
    return None


def _counts_rows(op: Op) -> bool:
    """Whether the op numbers rows, as `torch.tensor(range(len(x)))` or `arange(len(x)) * n + offsets` do."""
    if op.kind == "clone":
        return op.reads()[0].constant is not None
    makers = [value.producer for value in op.reads()] if op.kind == "add" else []
    makers += [value.producer for maker in makers if maker and maker.kind == "mul" for value in maker.reads()]
    return any(maker and maker.kind == "arange" for maker in makers)


def given_groups(samples: Samples, known: set[Value]) -> Iterator[Value]:
    """Inputs by which rows are pooled for good. The samples are then the groups, such as whole graphs."""
    wiring = samples.wiring
    feeds_rows = set[Value]()
    for op in reversed([op for op in wiring.program.ops if not op.backward]):
        rows = [slot.ref for slot in wiring.of_op[op] if not slot.is_result and samples.axes(slot)]
        if any(value in feeds_rows or value in samples.strides for value in op.outputs()):
            feeds_rows.update(op.reads())
        elif op.kind == "mm" or op.kind.removesuffix("_") in _POOLS:
            sources = [given_positions(ref, known) for ref in rows if ref.value in known]
            if len(sources) < len(rows):  # else nothing but inputs is pooled
                yield from filter(None, sources)
