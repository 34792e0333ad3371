"""The private names of torch that tracing and the runtime need. `runtime/engines/` lists its own.

They are looked up on import, so a torch that lacks one is refused at once, and any other is accepted.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, reduce
from operator import attrgetter
from typing import Any, Self
from unittest.mock import patch

import torch

from laplacer.errors import USE_DISPATCH, LaplacerError, private_names_of

_of_torch = partial(private_names_of, "torch", torch.__version__, tried="2.11 to 2.14")

# A module's own dicts, which torch reads without asking for them by name.
MODULES, PARAMETERS, BUFFERS = TABLES = ("_modules", "_parameters", "_buffers")
_GLOBAL_HOOKS = [f"_global_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]

with _of_torch():
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
    from torch.utils._pytree import TreeSpec as TreeSpec
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_is_leaf as tree_is_leaf
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    disable_dispatch_modes = _disable_current_modes
    current_dispatch_mode = _get_current_dispatch_mode
    current_function_mode = torch.overrides._get_current_function_mode
    without_function_mode = torch.overrides._pop_mode_temporarily
    scoped_library = torch.library._scoped_library
    assume = torch._check
    ITEM = torch.ops.aten._local_scalar_dense.default
    unsafe_view = torch.ops.aten._unsafe_view
    COMPOSITE_KERNEL = torch._C.DispatchKey.CompositeExplicitAutograd
    AUTOCAST_KEY = torch._C.DispatchKey.AutocastCPU
    # Where ATen's ops are bound to Python, out of reach of those who patch `torch` or `Tensor`.
    BINDINGS = attrgetter("_VariableFunctions", "_nn", "_linalg", "TensorBase")(torch._C)
    dispatch_mode_count = torch._C._len_torch_dispatch_stack
    below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    _AUTOGRAD_KEYS = reduce(
        torch._C.DispatchKeySet.add,
        attrgetter("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")(torch._C.DispatchKey),
        torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView),
    )
    set_grad_enabled = torch._C._set_grad_enabled
    batch_norm_by_backend = torch._batch_norm_impl_index
    batch_norm_backward_by_backend = torch.ops.aten._batch_norm_impl_index_backward.default
    flatten_for_cudnn = torch._cudnn_rnn_flatten_weight
    can_flatten_for_cudnn = torch._use_cudnn_rnn_flatten_weight

    # Those that the code below reads, patches or overrides only later.
    attrgetter("_get_mkldnn_enabled", "_set_mkldnn_enabled", "_current_autograd_node")(torch._C)
    attrgetter("_only_lift_cpu_tensors", "_set_only_lift_cpu_tensors")(torch._C)
    attrgetter("_get_sequence_nr", "function.BackwardCFunction._sequence_nr")(torch.autograd)
    attrgetter("Variable._execution_engine.run_backward")(torch.autograd)
    attrgetter("_dispatch_tls_local_include_set", "_dispatch_tls_local_exclude_set")(torch._C)
    attrgetter("_ForceDispatchKeyGuard", "_dynamo.guards.TensorGuards")(torch._C)
    attrgetter("_is_compiling_flag", "_is_exporting_flag")(torch.compiler)
    attrgetter("_version", "_is_view", "_backward_hooks", "_post_accumulate_grad_hooks")(torch.Tensor)
    attrgetter("_validate_args")(torch.distributions.Distribution)
    attrgetter("_detect_is_causal_mask")(torch.nn.modules.transformer)
    attrgetter("_dispatch_get_registrations_for_dispatch_key", "_ExcludeDispatchKeyGuard")(torch._C)
    attrgetter("_cast")(torch.amp.autocast_mode)
    attrgetter("_schema", "_op", "_op_dk")(ITEM)
    attrgetter("_apply", *TABLES)(torch.nn.Module())
    attrgetter(*_GLOBAL_HOOKS)(torch.nn.modules.module)


class ImmovableModule(torch.nn.Module):
    """Refuses `to`, `cuda`, `half` and the like, which all go through one private method."""

    def _apply(self, *_: Any, **__: Any) -> Self:
        raise LaplacerError(
            "the plan fixes each weight's device and dtype, so a placed model cannot be moved or cast. "
            "Leave this call out, or cast the model before tracing it. Trainer and accelerate make it too. "
            f"{USE_DISPATCH}"
        )


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, name) for name in _GLOBAL_HOOKS]


def gradient_hooks(tensor: torch.Tensor) -> Any:
    """The hooks from `register_hook`, as a dict or `None`."""
    return tensor._backward_hooks


def accumulation_hooks(tensor: torch.Tensor) -> Any:
    """The hooks from `register_post_accumulate_grad_hook`, as a dict or `None`."""
    return tensor._post_accumulate_grad_hooks


# Both kinds at once, and without a call in Python.
TENSOR_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def boxed_call(function: Any) -> Callable[..., Any]:
    """What an `OpOverload` passes its calls on to."""
    return function._op


def composite_kernel(function: Any) -> Callable[..., Any]:
    """ATen's own way to take an op apart. `decompose` prefers one in Python, which may give other ops."""
    return partial(function._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def tensors_unchanged(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """A test that each still has its class, dtype, device, shape, strides and `requires_grad`."""
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(guard.check, *tensors)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def schema(function: Any) -> Any:
    """The signature of an ATen op, or `None` for a Python function."""
    return getattr(function, "_schema", None)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@cache
def ops_with_kernel(key: str) -> frozenset[str]:
    """The ATen ops, as `name` or `name.overload`, that torch itself has a kernel for under a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def without_autocast_kernels() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(AUTOCAST_KEY))


def custom_functions_cast_on_cpu(applies: Callable[[str], bool]) -> AbstractContextManager[Any]:
    """`torch.amp.custom_fwd(cast_inputs=...)` casts only the tensors on its own type of device."""
    cast = torch.amp.autocast_mode._cast

    def on_cpu(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if applies(device_type) else device_type, dtype)

    return patch.object(torch.amp.autocast_mode, "_cast", on_cpu)


def autograd_again() -> AbstractContextManager[Any]:
    """Undoes `below_autograd`."""
    excluded = torch._C._dispatch_tls_local_exclude_set() - _AUTOGRAD_KEYS
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def run_backward(outputs: Any, gradients: Any, inputs: Any, retain_graph: bool) -> Any:
    """`torch.autograd.grad` on tuples, with `allow_unused` and without its checks."""
    engine: Any = torch.autograd.Variable._execution_engine
    return engine.run_backward(outputs, gradients, retain_graph, False, inputs, True, accumulate_grad=False)


def running_autograd_node() -> int | None:
    """The sequence number of the backward node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


def newest_autograd_node() -> int:
    """The sequence number of the backward node that this thread made last."""
    return torch.autograd._get_sequence_nr() - 1


def expression(number: Any) -> Any:
    """A symbolic number in the symbols that it was made from, before torch substitutes any."""
    with _of_torch():  # only an instance has this name, so it cannot be looked up on import
        return number.node._expr


def evaluate(formula: Any, numbers: dict[Any, Any]) -> Any:
    """An `expression` with these numbers for its symbols, by Python's arithmetic."""
    return sympy_interp(PythonReferenceAnalysis, numbers, formula)


@contextmanager
def _switched(read: Callable[[], bool], write: Callable[[bool], None], value: bool) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def without_mkldnn() -> AbstractContextManager[None]:
    return _switched(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False)


def constants_made_on_cpu() -> AbstractContextManager[None]:
    """`torch.tensor(..., device="cuda")` is made on the CPU and moved, with a GPU as without."""
    return _switched(torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors, True)


@contextmanager
def without_value_checks() -> Iterator[None]:
    """Keep torch and other libraries from looking at the values of tensors, which a trace does not have."""
    with ExitStack() as stack:
        # Without the hint, nn.TransformerEncoder looks at its mask's values. Applying the mask does as well.
        stack.enter_context(
            patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _trust_the_hint)
        )
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        # Libraries skip their checks of tensor values when they see that they are being exported.
        stack.enter_context(patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True))
        yield


def _trust_the_hint(
    mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> bool:
    return is_causal is True
