"""The sizes of an op: the shapes and settings that decide how long it takes."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from laplacer.problem.arrays import Ints, ints

NO_SIZES = -1  # in `Graph.sizes_of`
NO_BATCH, UNKNOWN_BATCH = -1, -2  # in `Graph.tensor_batch_dim`
MAX_DIMS = 64

Attribute = bool | int | float | str | tuple[int, ...]


class Operand(NamedTuple):
    """A tensor as one op reads or writes it, so after any views."""

    shape: tuple[int, ...]
    dtype: str  # by PyTorch's name, such as "bfloat16"
    bits: int  # of one entry
    name: str = ""  # of the argument, such as "bias"
    batch_dim: int | None = None  # its length is a multiple of the batch size, such as batch × tokens
    is_weight: bool = False  # a parameter or a buffer
    broadcast: tuple[int, ...] = ()  # dimensions along which one stored entry is repeated
    dim_order: tuple[int, ...] = ()  # from outermost to innermost in memory; empty if that is 0, 1, ...
    has_gaps: bool = False  # as a slice of a larger tensor has
    is_looked_up: bool = False  # the op reads only the entries that it returns

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        """The bytes in memory, where a broadcast dimension is stored once."""
        stored = (size for dim, size in enumerate(self.shape) if dim not in self.broadcast)
        return math.prod(stored) * self.bits / 8

    def resized(self, parts: int | Fraction) -> "Operand":
        """This operand on 1 / `parts` of the batch. A length that does not divide evenly is rounded up."""
        if (dim := self.batch_dim) is None:
            return self
        return self._replace(shape=(*self.shape[:dim], -(-self.shape[dim] // parts), *self.shape[dim + 1 :]))


class OpSizes(NamedTuple):
    """One row of `Graph.op_sizes`. Ops that agree in all of this share a row."""

    op_type: str
    operands: tuple[Operand, ...]
    results: tuple[Operand | None, ...]  # `None` where a result is not made, or never used
    attributes: tuple[tuple[str, Attribute], ...] = ()  # such as a convolution's stride
    flops: float = 0.0
    is_resizable: bool = False  # whether every `batch_dim` is known, so that `None` means no batch

    def attribute(self, name: str, default: Any = None) -> Any:
        return dict(self.attributes).get(name, default)

    def operand(self, name: str) -> Operand | None:
        """The first operand of this name, or `None`."""
        return next((operand for operand in self.operands if operand.name == name), None)

    @property
    def bytes_moved(self) -> float:
        written = sum(result.nbytes for result in self.results if result)
        reads = (min(each.nbytes, written) if each.is_looked_up else each.nbytes for each in self.operands)
        return sum(reads) + written

    @property
    def holds_batch(self) -> bool:
        return any(each and each.batch_dim is not None for each in (*self.operands, *self.results))

    def resized(self, parts: int | Fraction) -> "OpSizes | None":
        """The same op on 1 / `parts` of the batch, or `None` if it is not known where the batch is."""
        if parts == 1:
            return self
        if not self.is_resizable:
            return None
        return self._replace(
            operands=tuple(operand.resized(parts) for operand in self.operands),
            results=tuple(result and result.resized(parts) for result in self.results),
            flops=float(Fraction(self.flops) / parts) if self.holds_batch else self.flops,
        )


def size_columns(of_each_op: Iterable[OpSizes | None]) -> dict[str, Any]:
    """The `op_sizes` and `sizes_of` of a graph whose ops have these sizes."""
    rows: dict[OpSizes, int] = {}
    sizes_of: Ints = ints([rows.setdefault(sizes, len(rows)) if sizes else NO_SIZES for sizes in of_each_op])
    return {"op_sizes": tuple(rows), "sizes_of": sizes_of}
