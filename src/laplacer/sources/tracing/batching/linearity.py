"""In which arguments an op is linear: only through those can the parts' sums be added up afterwards."""

from collections.abc import Callable, Iterator
from typing import Any

from laplacer.sources.tracing.program import ACCUMULATE, Op, Ref

MEAN, SUM = 1, 2  # the `reduction` of a loss

Term = tuple[int, ...]  # the positions of the arguments that are multiplied


def _each(kinds: str, *terms: Term) -> dict[str, tuple[Term, ...]]:
    return dict.fromkeys(kinds.split(), terms)


# The result is the sum of these terms. Each tensor of a list is a term of its own.
_TERMS = {
    **_each(
        f"{ACCUMULATE} clone _to_copy neg sum mean div cat stack repeat flip roll tril triu cumsum zero "
        "index index_select gather _conj view_as_real view_as_complex",
        (0,),
    ),
    **_each("add sub rsub copy fill", (0,), (1,)),
    **_each("mul mm bmm mv dot", (0, 1)),
    **_each("addmm baddbmm addmv", (0,), (1, 2)),
    **_each("where", (1,), (2,)),
    **_each("masked_fill constant_pad_nd index_put _index_put_impl _unsafe_index_put", (0,), (2,)),
    **_each("index_add scatter_add scatter", (0,), (3,)),
}
_ZEROS = ("zeros", "zeros_like", "new_zeros")


def terms(op: Op) -> Iterator[tuple[int, list[Any]]]:
    """Each term's factors, with the position of the first."""
    found = _TERMS.get(op.kind.removesuffix("_"), ((0,),) if "backward" in op.kind else ())
    rounds = op.kwargs.get("rounding_mode") or "reduce" in op.kwargs or _truncates(op)
    for first, *others in () if rounds else found:
        item = op.args[first] if first < len(op.args) else 0
        for factor in item if isinstance(item, list | tuple) else (item,):
            yield first, [factor, *(op.args[position] for position in others)]


def is_linear(op: Op, is_sum: Callable[[Any], bool]) -> bool:
    """Whether the op, run on each part's sums, gives results that add up to its result on their totals."""
    counts = [sum(map(is_sum, factors)) for _, factors in terms(op)]
    return sum(counts) == sum(map(is_sum, op.refs())) and max(counts, default=0) <= 1


def constant_terms(op: Op, varies: Callable[[Any], bool]) -> list[tuple[int, Any]]:
    """Terms that every part would add in full, such as a penalty on the weights, each by its first factor."""
    return [
        (position, factors[0])
        for position, factors in terms(op)
        if not any(map(varies, factors)) and not _is_zero(factors[0])
    ]


def averages(op: Op) -> bool:
    """Whether the op divides by the number of entries that it is given."""
    return op.kind == "mean" or (op.arguments().get("reduction") == MEAN and not op.kind.startswith("nll"))


def _truncates(op: Op) -> bool:
    """A cast to whole numbers, or to truth values."""
    whole = {out.layout.dtype for out in op.outputs() if not out.layout.dtype.is_floating_point}
    is_cast = op.kind in ("_to_copy", "copy_") and any(not dtype.is_complex for dtype in whole)
    return is_cast and any(ref.layout.dtype not in whole for ref in op.refs())


def _is_zero(item: Any) -> bool:
    if not isinstance(item, Ref):
        return isinstance(item, int | float) and not item
    return item.value.producer is not None and item.value.producer.kind in _ZEROS
