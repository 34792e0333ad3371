"""Recording the ATen calls that a model makes on fake tensors, below autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.aten_calls import (
    SHAPE_ONLY,
    SPLITS,
    aten,
    map_tensors,
    needs_a_device,
    tensors_in,
    written_tensors,
)
from laplacer.sources.tracing.cuda_results import arguments_read_on_cuda, results_on_cuda
from laplacer.sources.tracing.hidden_dependencies import HiddenDependencies
from laplacer.sources.tracing.program import INPUT, Op, Program, Ref, TensorLayout, Value
from laplacer.sources.tracing.tidy import tidy
from laplacer.sources.tracing.torch_internals import (
    ITEM,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    newest_autograd_node,
    running_autograd_node,
)
from laplacer.sources.tracing.trees import ACCEPTED, PLAIN

_OWN_GENERATOR = (
    "`forward` draws from a torch.Generator of its own. A placed model does not seed it again, and its "
    "devices draw from it in no fixed order. Leave `generator` out, and seed with torch.manual_seed."
)


class TracingMode(FakeTensorMode):
    """Its own class, so that a tensor left over from an earlier trace is known as one."""


class Recorder(TorchDispatchMode):
    """Records ops. It follows storages and not tensors, so a view leaves no op behind."""

    def __init__(self, shapes: ShapeEnv | None = None) -> None:
        super().__init__()
        self._mode = TracingMode(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)
        self.ops: list[Op] = []
        self.state: list[Value] = []
        self.modules = [""]
        self.backward = False
        self.stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self.met: dict[torch.Tensor, None] = {}  # real tensors that reached an op
        self.sharing: dict[torch.Tensor, list[torch.Tensor]] = {}  # real tensors, with those in their memory
        self.caveats: dict[str, None] = {}
        self.decide: Callable[[torch.Tensor], bool] | None = None  # while set, conditions get real answers
        self._values: dict[torch.UntypedStorage, Value] = {}
        self._forward_of: dict[int, Op | Value] = {}  # by autograd's sequence number
        self._dependencies = HiddenDependencies()
        self._paused = False

    def faking(self) -> AbstractContextManager[Any]:
        """The mode in which new tensors are fake, and on the CPU.

        The meta device will not do, since some losses silently have no backward pass there.
        """
        return self._mode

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

    def add_state(self, real: torch.Tensor, names: tuple[str, ...] = ()) -> torch.Tensor:
        """Return a fake stand-in for a parameter or buffer, or without `names` for a constant."""
        is_parameter = bool(names) and isinstance(real, torch.nn.Parameter)
        # A dense copy of a tensor that shares its memory would miss the writes to the others.
        layout = TensorLayout.of(real) if real in self.sharing else TensorLayout.dense(real)
        value = Value(layout, None, names, is_parameter, None if names else real)
        for other in (self.stand_ins[each] for each in self.sharing.get(real, ()) if each in self.stand_ins):
            value.aliases.append(self._values[other.untyped_storage()])
            value.aliases[-1].aliases.append(value)
        with self.paused():
            fake = value.layout.empty("cpu")
        if is_parameter:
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
        return Ref(
            self._values[tensor.untyped_storage()], TensorLayout.of(tensor), int(tensor.storage_offset())
        )

    def output(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.ref(leaf.clone() if self.ref(leaf).value.is_state else leaf)
        if not isinstance(leaf, PLAIN):
            raise LaplacerError(
                f"the model returns a {type(leaf).__name__}. Return {ACCEPTED}. "
                "For a Hugging Face model, pass use_cache=False."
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
        if func is ITEM and self._is_never_true(args[0]):
            return False
        if func is ITEM and self.decide and args[0].dtype == torch.bool:
            return self.decide(args[0])
        args, kwargs = map_tensors(self._fake, (args, kwargs))
        if needs_a_device(func, args, kwargs):
            kwargs["device"] = torch.device("cpu")
        written = written_tensors(func, args, kwargs)
        sizes = [tensor.untyped_storage().nbytes() for tensor in written]
        result = func(*args, **kwargs)
        if sizes != [tensor.untyped_storage().nbytes() for tensor in written]:
            raise LaplacerError(f"{func} resizes a tensor in place. Use the form that returns a new one.")
        made = tensors_in(result)
        if any(tensor.layout != torch.strided for tensor in made):
            raise LaplacerError(f"{func} makes a sparse tensor, which cannot be placed. Use a dense one.")
        if not written and all(map(self._is_view, made)) and not (made and func.overloadpacket in SPLITS):
            if made and func is not aten.detach.default:
                value = self.ref(made[0]).value
                self._own_autograd_node(value.producer or value)
            return result
        with self.paused():
            args, result = arguments_read_on_cuda(func, args), results_on_cuda(func, result)
        return self.record(func.overloadpacket.__name__, func, args, kwargs, result, written)

    def record(
        self,
        kind: str,
        function: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        written: Sequence[Any] = (),
        replays: Op | None = None,
    ) -> Any:
        """Note one call, and return its result with each new tensor in a storage of its own."""
        args, kwargs = map_tensors(self.ref, (tuple(args), kwargs))
        op = Op(kind, function, args, kwargs, backward=self.backward, replays=replays)
        op.module, op.returns_views = self.modules[-1], getattr(function, "is_view", False)
        op.has_autograd = torch.is_grad_enabled()
        if getattr(function, "overloadpacket", None) in SHAPE_ONLY:
            model = op.args[0]
            op.args = (model.layout, *op.args[1:])
            op.after += [model.value.producer] if model.value.producer else []
        for tensor in written:
            self._write(op, tensor)
        self._dependencies.note(op)
        if isinstance(kwargs.get("generator"), torch.Generator):
            self.caveats[_OWN_GENERATOR] = None
        result = self._keep(op, result, written)
        if (node := running_autograd_node()) is not None:
            op.follows = self._forward_of.get(node)
        self._own_autograd_node(op)
        self.ops.append(op)
        return result

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            raise LaplacerError(f"a {tensor.layout} tensor cannot be placed. Use a dense one.")
        if isinstance(tensor, FakeTensor):
            if tensor.untyped_storage() in self._values:
                return tensor
            if isinstance(tensor.fake_mode, TracingMode) and tensor.fake_mode is not self._mode:
                raise LaplacerError(
                    "it uses a tensor that an earlier trace left in a cache, and that has no values. "
                    "Clear the cache, and fill it by running the model once before tracing."
                )
        if tensor not in self.stand_ins:
            self.add_state(tensor)
        self.met[tensor] = None
        return self.stand_ins[tensor]

    def _is_view(self, tensor: torch.Tensor) -> bool:
        value = self._values.get(tensor.untyped_storage())
        plain = not (tensor.is_conj() or tensor.is_neg())
        return value is not None and value.layout.dtype == tensor.dtype and plain

    def _is_never_true(self, condition: torch.Tensor) -> bool:
        """Whether it is `torch.rand([]) < 0`: layer drop that is off, as in OPT, BART and Whisper."""
        test = self.ref(condition).value.producer
        if not test or test.kind != "lt" or not isinstance(test.args[1], int | float) or test.args[1]:
            return False
        return getattr(test.args[0].value.producer, "kind", "") == "rand"

    def _new_value(self, tensor: torch.Tensor, op: Op) -> Value:
        value = self._values[tensor.untyped_storage()] = Value(TensorLayout.of(tensor), op)
        return value

    def _keep(self, op: Op, tensor: Any, written: Sequence[Any]) -> Any:
        if isinstance(tensor, list | tuple):
            return type(tensor)(self._keep(op, part, written) for part in tensor)
        if not isinstance(tensor, torch.Tensor) or any(tensor is other for other in written):
            op.results.append(None)
            return tensor
        shared = tensor.untyped_storage() in self._values
        tensor = self._own_storage(tensor, shared)
        op.returns_views |= shared
        op.results.append(self._new_value(tensor, op))
        return tensor

    def _own_storage(self, tensor: torch.Tensor, shared: bool) -> torch.Tensor:
        if not shared and tensor.untyped_storage().nbytes() == tensor.nbytes:
            return tensor
        with self.paused():
            return TensorLayout.dense(tensor).empty("cpu")

    def _write(self, op: Op, tensor: torch.Tensor) -> None:
        old = self.ref(tensor).value
        if old.is_state:
            op.changes += [old, *old.aliases]
        elif old.producer is not op:
            if getattr(old.producer and old.producer.function, "is_view", False):
                raise LaplacerError(f"{op.kind} writes through a view of another dtype. Clone it first.")
            op.rewrites[old] = self._values[tensor.untyped_storage()] = Value(old.layout, op)

    def _own_autograd_node(self, owner: Op | Value) -> None:
        """Note that the newest backward node is `owner`'s.

        Autograd makes it just before the op arrives here.
        """
        self._forward_of.setdefault(newest_autograd_node(), owner)
