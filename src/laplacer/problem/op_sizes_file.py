"""The rows of `op_sizes` in a graph file. Entries that have their default are left out."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from laplacer.problem.files import Column, Record
from laplacer.problem.op_sizes import MAX_DIMS, Attribute, Operand, OpSizes
from laplacer.problem.units import LARGEST, Amount

_Dims = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=MAX_DIMS)]


class _OperandRecord(Record):
    shape: _Dims
    dtype: str
    bits: Annotated[int, Field(ge=1, le=128)]
    name: str = ""
    batch_dim: Annotated[int, Field(ge=0)] | None = None
    is_weight: bool = False
    broadcast: _Dims = ()
    dim_order: _Dims = ()
    has_gaps: bool = False
    is_looked_up: bool = False

    @model_validator(mode="after")
    def _check_dims(self) -> Self:
        shape, dims = list(self.shape), list(range(len(self.shape)))
        if math.prod(filter(None, shape)) > LARGEST:
            raise ValueError(f"the shape {shape} has over {LARGEST:g} entries. Make the graph again.")
        if self.batch_dim not in (None, *dims) or not set(self.broadcast) <= set(dims):
            raise ValueError(
                f"batch_dim = {self.batch_dim} or broadcast = {list(self.broadcast)} names a dimension "
                f"that the shape {shape} lacks. Number them from 0."
            )
        if self.dim_order and sorted(self.dim_order) != dims:
            raise ValueError(f"dim_order = {list(self.dim_order)}. List each of {dims} once.")
        return self


class OpSizesRecord(Record):
    op_type: str
    operands: Column[_OperandRecord] = Field([])
    results: Column[_OperandRecord | None] = Field([])
    attributes: dict[str, Any] = Field({})
    flops: Amount = 0.0
    is_resizable: bool = False

    @model_validator(mode="after")
    def _check_attributes(self) -> Self:
        for name, value in self.attributes.items():
            if not _is_attribute(value):
                raise ValueError(
                    f"the attribute {name[:100]!r} must be text, a number up to {LARGEST:g}, or a list of up "
                    f"to {MAX_DIMS} whole numbers. Correct it, or leave it out."
                )
        return self

    def as_sizes(self) -> OpSizes:
        return OpSizes(
            self.op_type,
            tuple(Operand(**vars(operand)) for operand in self.operands),
            tuple(Operand(**vars(result)) if result else None for result in self.results),
            stored_attributes(self.attributes),
            self.flops,
            self.is_resizable,
        )


def _is_attribute(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= MAX_DIMS and all(isinstance(each, int) and _is_attribute(each) for each in value)
    return isinstance(value, str) or (isinstance(value, int | float) and abs(value) <= LARGEST)


def stored_attributes(attributes: dict[str, Any]) -> tuple[tuple[str, Attribute], ...]:
    """The attributes that a graph file can hold, in the form of `OpSizes.attributes`."""
    return tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in sorted(attributes.items())
        if _is_attribute(value)
    )


def sizes_as_json(sizes: OpSizes) -> dict[str, Any]:
    return _without_defaults(sizes) | {
        "operands": list(map(_without_defaults, sizes.operands)),
        "results": [result and _without_defaults(result) for result in sizes.results],
        **({"attributes": dict(sizes.attributes)} if sizes.attributes else {}),
    }


def _without_defaults(row: Operand | OpSizes) -> dict[str, Any]:
    defaults = row._field_defaults
    return {key: value for key, value in row._asdict().items() if (key, value) not in defaults.items()}
