"""A traced model as calls on values: what a `Graph` is made from, and what the runtime runs."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from laplacer.sources.tracing.attribute_reads import Reads
from laplacer.sources.tracing.torch_internals import schema
from laplacer.sources.tracing.trees import Structure

INPUT, RESIDENT, ACCUMULATE = "input", "resident", "accumulate_grad"  # kinds of op that call nothing
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def dense(cls, tensor: torch.Tensor) -> "TensorLayout":
        """A layout without gaps or overlaps, with the tensor's dimensions in the same order in memory."""
        strides, step = [0] * tensor.dim(), 1
        for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
            strides[dim], step = step, step * max(tensor.shape[dim], 1)
        return cls(tuple(tensor.shape), tuple(strides), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


@dataclass(eq=False)
class Value:
    """A dense block of memory: one op's result, or resident state if it has no producer."""

    layout: TensorLayout
    producer: "Op | None" = field(default=None, repr=False)
    names: tuple[str, ...] = ()  # of a parameter or buffer; a tied one has several
    is_parameter: bool = False
    constant: torch.Tensor | None = None  # a tensor that the model uses but never registered
    aliases: list["Value"] = field(default_factory=list, repr=False)  # other state in the same memory

    @property
    def is_state(self) -> bool:
        return self.producer is None

    @property
    def name(self) -> str:
        """The name of an input or of state, for messages."""
        if self.producer:
            return f"input {self.producer.name.removeprefix(f'{INPUT}/')!r}"
        return self.names[0] if self.names else "a tensor that is no buffer"

    @property
    def key(self) -> Hashable:
        """Identifies a piece of state in every trace of one model."""
        return self.names or id(self.constant)


@dataclass(frozen=True)
class Ref:
    """How an op sees a value. Any chain of views comes down to a shape, strides and an offset."""

    value: Value
    layout: TensorLayout
    offset: int = 0

    @cached_property
    def is_whole(self) -> bool:
        return self.layout == self.value.layout


@dataclass(eq=False)
class Formula:
    """A number that Python worked out from the results of `.item()`."""

    expression: Any
    items: dict[Any, Value] = field(repr=False)  # by SymPy symbol


@dataclass(eq=False)
class Op:
    """One call, with a `Ref` in place of each tensor argument."""

    kind: str
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Value | None] = field(default_factory=list)  # `None` where nothing is kept
    # An in-place op makes a new version of the value that it writes, but changes state in place.
    rewrites: dict[Value, Value] = field(default_factory=dict)
    changes: list[Value] = field(default_factory=list)
    returns_views: bool = False  # its results must be copied to become values of their own
    gradients: list[tuple[Value, Ref]] = field(default_factory=list)  # added to these weights' `.grad`
    after: list["Op"] = field(default_factory=list, repr=False)  # dependencies that carry no data
    follows: "Op | Value | None" = field(default=None, repr=False)  # such as a backward op's forward op
    needs: list[Value] = field(default_factory=list)  # read for a number or a size, not as a tensor
    # The gradients that set a recomputation off. A plan's order waits for them, but the op is not given them.
    awaits: list[Value] = field(default_factory=list, repr=False)
    has_autograd: bool = False  # whether autograd was recording; in the backward pass, a sign of a checkpoint
    replays: "Op | None" = field(default=None, repr=False)  # draws that op's random numbers again
    has_rows: bool = True  # false in a part of a batch for an op that does the same in every part
    assumes: str = ""  # what stands in for something that only real values decide; such an op cannot run
    routes: bool = False  # it works on tokens in the order of their experts, and keeps them apart
    backward: bool = False
    module: str = ""
    name: str = ""
    group: int = 0

    @property
    def is_random(self) -> bool:
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(self.function, "tags", ())
        return is_seeded or bool(self.kwargs.get("dropout_p"))

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, in the order of the op's schema and with its defaults."""
        names, defaults = _parameters(self.function)
        given = dict(zip(names or map(str, range(len(self.args))), self.args, strict=False)) | self.kwargs
        return given | {name: value for name, value in defaults.items() if name not in given}

    def refs(self) -> Iterator[Ref]:
        for argument in (*self.args, *self.kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Ref):
                    yield item

    def reads(self) -> list[Value]:
        return list(dict.fromkeys([*(ref.value for ref in self.refs()), *self.needs]))

    def outputs(self) -> list[Value]:
        return [value for value in (*self.results, *self.rewrites.values()) if value]

    def weight_casts(self) -> list["Op"]:
        """The ops whose copies of a weight it reads, as under autocast."""
        makers = (value.producer for value in self.reads())
        return [op for op in makers if op and op.kind == "_to_copy" and op.args[0].value.is_parameter]

    def state(self) -> list[Value]:
        return [value for value in self.reads() if value.is_state] + [weight for weight, _ in self.gradients]


@cache
def _parameters(function: Any) -> tuple[list[str], dict[str, Any]]:
    formal = signature.arguments if (signature := schema(function)) else []
    defaults = {each.name: each.default_value for each in formal if each.has_default_value()}
    return [each.name for each in formal], defaults


@dataclass
class MaskCheck:
    """A condition on the inputs' values that the model branched on, and the ops that work it out."""

    condition: Ref
    ops: list[Op] = field(default_factory=list)
    inputs: dict[str, Value] = field(default_factory=dict)
    answer: bool = True


@dataclass
class Program:
    """Ops in the order in which the model ran them."""

    ops: list[Op]
    inputs: dict[str, Op]  # by their place in the call, such as `x` or `batch.labels`
    state: list[Value]
    outputs: list[Any]  # `Ref`s and plain leaves; for training, the loss alone
    output_structure: Structure
    loss_index: int | None  # among the model's outputs; `None` if a stand-in loss drove the backward pass
    caveats: list[str]  # where running these ops may not be what the model's author meant
    reads: Reads  # the attributes that `forward` read
    mask_checks: list[MaskCheck]  # the program holds for the calls that give the same answers

    def mask_answers(self) -> list[bool]:
        return [check.answer for check in self.mask_checks]

    def assumptions(self) -> list[str]:
        return sorted({op.assumes for op in self.ops if op.assumes})

    def made_from_inputs(self) -> set[Value]:
        """The inputs, and all values that the forward pass makes from them."""
        values = {value for op in self.inputs.values() for value in op.outputs()}
        for op in self.ops:
            if not op.backward and not values.isdisjoint(op.reads()):
                values.update(op.outputs())
        return values

    def returned(self) -> set[Value]:
        return {leaf.value for leaf in self.outputs if isinstance(leaf, Ref)}
