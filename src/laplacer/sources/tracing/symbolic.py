"""Recording a model that reads its tensors' values: `.item()`, or sizes such as that of `x[mask]`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.aten_calls import aten, tensors_in
from laplacer.sources.tracing.indexing import SymbolicIndices
from laplacer.sources.tracing.program import SYMBOLIC, Formula, Op, Program, Ref, TensorLayout, Value
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.torch_internals import ITEM, assume, expression

LARGEST_SIZE = "the largest possible size of each data-dependent tensor"
_UNBOUNDED = "unbounded"
_NO_BOUND = 2**48  # torch marks some unknown sizes with the largest integer
_CUTS = (aten.slice, aten.narrow, aten.split_with_sizes)


class SymbolicRecorder(Recorder):
    """Records such values as symbols, as `torch.export` does. `finish` makes them formulas and bounds."""

    def __init__(self) -> None:
        super().__init__(ShapeEnv())
        self._items: dict[Any, Value] = {}  # the symbols that `.item()` gave, with the tensor of each
        self._sources: dict[Any, list[Value]] = {}  # what must be computed before each symbol is known

    @contextmanager
    def faking(self) -> Iterator[None]:
        with super().faking(), SymbolicIndices():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = len(self.ops)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self._paused or func.namespace == "prim":
            return result
        made = tensors_in(result)
        fresh = [symbol for symbol in _symbols([result]) if symbol not in self._sources]
        if fresh and func is ITEM:
            self.record("item", aten.clone.default, args, {}, torch.empty(args[0].shape, dtype=args[0].dtype))
            self._sources[fresh[0]] = self.ops[-1].outputs()
            self._items[fresh[0]] = self.ops[-1].outputs()[0]
        elif fresh and len(self.ops) > count:  # the op finds a size, as `nonzero` does
            found = Value(TensorLayout((), (), torch.int64), self.ops[-1])
            self.ops[-1].results.append(found)
            self._sources |= {symbol: [found] for symbol in fresh}
        elif fresh:  # a view, such as `x[:n]`
            self._sources |= dict.fromkeys(fresh, self._needs(_symbols(args)))
        if func.overloadpacket in _CUTS:
            for piece in made:
                for size, whole in zip(piece.shape, map(_largest, args[0].shape), strict=True):
                    if whole is not None and _largest(size) is None:
                        assume(size <= whole)
        return result

    def _own_storage(self, tensor: torch.Tensor, shared: bool) -> torch.Tensor:
        if not _symbols([tensor]):
            return super()._own_storage(tensor, shared)
        with self.paused():
            return torch.empty(tensor.shape, dtype=tensor.dtype) if shared else tensor

    def ref(self, tensor: torch.Tensor) -> Ref:
        tensor = self._fake(tensor)
        offset: Any = tensor.storage_offset()
        return Ref(self._values[tensor.untyped_storage()], TensorLayout.of(tensor), offset)

    def output(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            dtype = {torch.SymBool: torch.bool, torch.SymInt: torch.int64}.get(type(leaf), torch.float64)
            return super().output(torch.scalar_tensor(cast(float, leaf), dtype=dtype))
        return super().output(leaf.clone() if _symbols([leaf]) else leaf)

    def finish(self, program: Program, gradients: list[tuple[Value, Ref]]) -> None:
        for op in program.ops:
            self._resolve(op)
        for value in (value for op in program.ops for value in op.outputs()):
            value.layout = _bounded(value.layout)
        program.outputs = [_bounded(leaf) if isinstance(leaf, Ref) else leaf for leaf in program.outputs]
        super().finish(program, [(weight, _bounded(gradient)) for weight, gradient in gradients])
        if unbounded := [op.name for op in program.ops if op.assumes == _UNBOUNDED]:
            raise LaplacerError(
                f"a size in op {unbounded[0]!r} is data-dependent and has no upper bound. State one in "
                "`forward` with torch._check(size <= LIMIT), or use a mask of fixed size."
            )

    def _resolve(self, op: Op) -> None:
        arguments, layouts = [*op.args, *op.kwargs.values()], [value.layout for value in op.outputs()]
        seen: list[Any] = [*op.refs(), *(item for item in op.args if type(item) is TensorLayout)]
        carried = _symbols([value.layout for value in op.reads()])  # these arrive with their tensors
        op.needs = self._needs([symbol for symbol in _symbols(arguments) if symbol not in carried])
        is_sized = bool(_symbols([*seen, *layouts]) or _symbols(arguments).keys() - self._items.keys())
        if is_sized:
            shapes = [
                item.layout.shape if isinstance(item, Ref) else item.shape for item in (*seen, *layouts)
            ]
            bounded = all(_largest(size) is not None for shape in shapes for size in shape)
            op.assumes = (op.assumes or LARGEST_SIZE) if bounded else _UNBOUNDED

        def resolved(item: Any) -> Any:
            if isinstance(item, Ref | TensorLayout):
                return _bounded(item)
            if isinstance(item, list | tuple):
                return type(item)(map(resolved, item))
            if not isinstance(item, SYMBOLIC):
                return item
            if is_sized:  # such an op is only ever timed, never run for its result
                return (isinstance(item, torch.SymInt) and _largest(item)) or 1
            return Formula(expression(item), {symbol: self._items[symbol] for symbol in _symbols([item])})

        op.args, op.kwargs = resolved(op.args), {key: resolved(item) for key, item in op.kwargs.items()}

    def _needs(self, symbols: Any) -> list[Value]:
        return [value for symbol in symbols for value in self._sources.get(symbol, ())]


def _symbols(items: Any) -> dict[Any, None]:
    """The symbols in numbers, tensors, refs and layouts, in a fixed order."""
    found: dict[Any, None] = {}
    for item in items:
        if isinstance(item, SYMBOLIC):
            found |= dict.fromkeys(sorted(getattr(expression(item), "free_symbols", ()), key=str))
        elif isinstance(item, torch.Tensor):
            found |= _symbols([item.shape, item.stride(), item.storage_offset()])
        elif isinstance(item, Ref):
            found |= _symbols([item.layout, item.offset])
        elif isinstance(item, list | tuple):
            found |= _symbols(item)
    return found


def _largest(size: Any) -> int | None:
    if not isinstance(size, torch.SymInt):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper < _NO_BOUND else None


def _bounded(item: Any) -> Any:
    if isinstance(item, Ref):
        return Ref(item.value, _bounded(item.layout), 0 if _symbols([item.offset]) else item.offset)
    shape, stride = (tuple(_largest(size) or 0 for size in sizes) for sizes in item[:2])
    return TensorLayout(shape, stride, item.dtype)
