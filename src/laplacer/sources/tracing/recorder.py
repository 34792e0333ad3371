"""Recording the ATen calls that a model makes on fake tensors, below autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.calls import PLAIN
from laplacer.sources.tracing.program import INPUT, Layout, Op, Program, Ref, Value
from laplacer.sources.tracing.tidy import tidy

aten = torch.ops.aten
# Recurrent cells write into these pieces one by one, so each is made a value of its own.
_SPLITS = (aten.unsafe_split, aten.unsafe_split_with_sizes)
_SHAPE_ONLY = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
)


def tensors_in(items: Sequence[Any]) -> list[torch.Tensor]:
    nested = (item if isinstance(item, list | tuple) else (item,) for item in items)
    return [item for group in nested for item in group if isinstance(item, torch.Tensor)]


def flat_results(result: Any) -> list[Any]:
    """An op's results by position. One device may return `None` where another returns a tensor."""
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in flat_results(part)]
    return [result]


def map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map_tensors(function, part) for part in item)
    return function(item) if isinstance(item, torch.Tensor) else item


class Recorder(TorchDispatchMode):
    """Follows storages, not tensors: a view shares its storage, so it leaves no op behind."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.state: list[Value] = []
        self.modules = [""]
        self.backward = False
        self.stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self.met: dict[torch.Tensor, None] = {}  # real tensors that reached an op
        self._values: dict[torch.UntypedStorage, Value] = {}
        self._forward_of: dict[int, Op | Value] = {}  # by autograd's sequence number
        self._last_change: dict[Value, Op] = {}
        self._readers: dict[Value, list[Op]] = {}
        self._draws: dict[int, Op] = {}
        self._paused = False

    def faking(self) -> AbstractContextManager[Any]:
        """Fake CPU tensors: on the meta device some losses silently have no backward pass."""
        return FakeTensorMode(allow_non_fake_inputs=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextmanager
    def assuming(self, assumption: str) -> Iterator[None]:
        start = len(self.ops)
        yield
        for op in self.ops[start:]:
            op.assumes = assumption

    def add_state(self, real: torch.Tensor, value: Value) -> torch.Tensor:
        with self.paused():
            fake = value.layout.empty("cpu")
        if value.is_parameter:
            fake = torch.nn.Parameter(fake, real.requires_grad)
        self.state.append(value)
        self.stand_ins[real], self._values[fake.untyped_storage()] = fake, value
        return fake

    def add_input(self, name: str, example: torch.Tensor) -> tuple[Op, torch.Tensor]:
        with self.paused():
            fake = torch.empty(example.shape, dtype=example.dtype, device="cpu")
        op = Op(INPUT, name=f"input/{name}")
        op.results.append(self._new_value(fake, op))
        self.ops.append(op)
        return op, fake

    def ref(self, tensor: torch.Tensor) -> Ref:
        tensor = self._fake(tensor)
        return Ref(self._values[tensor.untyped_storage()], Layout.of(tensor), int(tensor.storage_offset()))

    def output(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.ref(leaf.clone() if self.ref(leaf).value.is_state else leaf)
        if not isinstance(leaf, PLAIN):
            raise LaplacerError(
                f"the model returns a {type(leaf).__name__}. Return tensors, alone or in tuples, lists and "
                "dicts. For a Hugging Face model, pass use_cache=False."
            )
        return leaf

    def finish(self, program: Program, gradients: list[tuple[Value, Ref]]) -> None:
        tidy(program, gradients)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or func.namespace == "prim":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):  # `torch.tensor(...)`
            return self.record("clone", aten.clone.default, args, {}, func(*args))
        if func is aten._local_scalar_dense.default and self._is_never_true(args[0]):
            return False
        args = map_tensors(self._fake, args)
        kwargs = {key: map_tensors(self._fake, item) for key, item in kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        written = _written(func, args, kwargs)
        sizes = [tensor.untyped_storage().nbytes() for tensor in written]
        result = func(*args, **kwargs)
        if sizes != [tensor.untyped_storage().nbytes() for tensor in written]:
            raise LaplacerError(f"{func} resizes a tensor in place. Use the form that returns a new one.")
        made = tensors_in(flat_results(result))
        if not written and all(map(self._is_view, made)) and not (made and func.overloadpacket in _SPLITS):
            if made and func is not aten.detach.default:
                value = self.ref(made[0]).value
                self._own_autograd_node(value.producer or value)
            return result
        if func is aten.native_batch_norm_backward.default and args[7]:
            args = (*args[:3], None, None, *args[5:])  # in training it ignores the running statistics
        return self.record(func.overloadpacket.__name__, func, args, kwargs, result, written)

    def record(
        self, kind: str, function: Any, args: Any, kwargs: Any, result: Any, written: Sequence[Any] = ()
    ) -> Any:
        """Note one call, and return its result with each new tensor in a storage of its own."""
        op = Op(kind, function, map_tensors(self.ref, tuple(args)), backward=self.backward)
        op.kwargs = {key: map_tensors(self.ref, item) for key, item in kwargs.items()}
        op.module, op.returns_views = self.modules[-1], getattr(function, "is_view", False)
        if getattr(function, "overloadpacket", None) in _SHAPE_ONLY:
            model = op.args[0]
            op.args = (model.layout, *op.args[1:])
            op.after += [model.value.producer] if model.value.producer else []
        for tensor in written:
            self._write(op, tensor)
        self._order_state(op)
        if op.is_random:
            self._note_draw(op)
        result = self._keep(op, result, written)
        if node := torch._C._current_autograd_node():
            op.follows = self._forward_of.get(node._sequence_nr())
        self._own_autograd_node(op)
        self.ops.append(op)
        return result

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor) and tensor.untyped_storage() in self._values:
            return tensor
        if tensor.layout != torch.strided:
            raise LaplacerError(f"a {tensor.layout} tensor cannot be placed. Use a dense one.")
        if tensor not in self.stand_ins:
            self.add_state(tensor, Value(dense_layout(tensor), constant=tensor))
        self.met[tensor] = None
        return self.stand_ins[tensor]

    def _is_view(self, tensor: torch.Tensor) -> bool:
        value = self._values.get(tensor.untyped_storage())
        plain = not (tensor.is_conj() or tensor.is_neg())
        return value is not None and value.layout.dtype == tensor.dtype and plain

    def _is_never_true(self, condition: torch.Tensor) -> bool:
        """`torch.rand([]) < 0`: layer drop that is switched off, as in OPT, BART and Whisper."""
        test = self.ref(condition).value.producer
        if not test or test.kind != "lt" or not isinstance(test.args[1], int | float) or test.args[1]:
            return False
        return getattr(test.args[0].value.producer, "kind", "") == "rand"

    def _new_value(self, tensor: torch.Tensor, op: Op) -> Value:
        value = self._values[tensor.untyped_storage()] = Value(Layout.of(tensor), op)
        return value

    def _keep(self, op: Op, tensor: Any, written: Sequence[Any]) -> Any:
        if isinstance(tensor, list | tuple):
            return type(tensor)(self._keep(op, part, written) for part in tensor)
        if not isinstance(tensor, torch.Tensor) or any(tensor is other for other in written):
            op.results.append(None)
            return tensor
        if tensor.layout != torch.strided:
            raise LaplacerError(f"{op.kind} makes a sparse tensor, which cannot be placed. Use a dense one.")
        shared = tensor.untyped_storage() in self._values
        tensor = self._own_storage(tensor, shared)
        op.returns_views |= shared
        op.results.append(self._new_value(tensor, op))
        return tensor

    def _own_storage(self, tensor: torch.Tensor, shared: bool) -> torch.Tensor:
        if not shared and tensor.untyped_storage().nbytes() == tensor.nbytes:
            return tensor
        with self.paused():
            return dense_layout(tensor).empty("cpu")

    def _note_draw(self, op: Op) -> None:
        """The seed counts the draws, so a checkpoint that rewinds the generator brings a number back."""
        number = torch.initial_seed()
        torch.default_generator.manual_seed((number + 1) % 2**64)
        if (first := self._draws.setdefault(number, op)) is not op and op.backward:
            op.replays, first.is_replayed = first, True
            op.after.append(first)

    def _write(self, op: Op, tensor: torch.Tensor) -> None:
        old = self.ref(tensor).value
        if old.is_state:
            op.changes.append(old)
        elif old.producer is not op:
            if getattr(old.producer and old.producer.function, "is_view", False):
                raise LaplacerError(f"{op.kind} writes through a view of another dtype. Clone it first.")
            op.rewrites[old] = self._values[tensor.untyped_storage()] = Value(old.layout, op)

    def _order_state(self, op: Op) -> None:
        """Keep each read of a buffer between the same two writes, in whatever order ops are run."""
        for value in op.state():
            op.after += [self._last_change[value]] if value in self._last_change else []
            if value in op.changes:
                op.after += self._readers.pop(value, [])
                self._last_change[value] = op
            else:
                self._readers.setdefault(value, []).append(op)

    def _own_autograd_node(self, owner: Op | Value) -> None:
        """Autograd makes an op's backward node just before the op reaches this mode."""
        self._forward_of.setdefault(torch.autograd._get_sequence_nr() - 1, owner)


def dense_layout(tensor: torch.Tensor) -> Layout:
    """A layout without gaps or overlaps that keeps the order of the tensor's dimensions in memory."""
    strides, step = [0] * tensor.dim(), 1
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        strides[dim], step = step, step * max(tensor.shape[dim], 1)
    return Layout(tuple(tensor.shape), tuple(strides), tensor.dtype)


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if func is aten.native_batch_norm.default:  # its schema hides that it updates the running statistics
        return tensors_in(args[3:5]) if args[5] else []
    if not func._schema.is_mutable or (torch.Tag.inplace_view in func.tags and "resize" not in func.__name__):
        return []
    formal = func._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write])
