"""Running a model once on fake tensors, forward and backward, to get its `Program`."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.nn.modules import module as module_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.control_flow import inlined_control_flow
from laplacer.sources.tracing.neutral_ops import neutral_ops
from laplacer.sources.tracing.program import Program, Ref, Value
from laplacer.sources.tracing.recorder import Recorder, dense_layout
from laplacer.sources.tracing.symbolic import SymbolicRecorder

# These print a traceback for each error that they raise.
_NOISY_LOGS = (fake_tensor.__name__, symbolic_shapes.__name__, "torch.fx.experimental.recording")
_NEEDS_A_VALUE = (fake_tensor.DataDependentOutputException, symbolic_shapes.GuardOnDataDependentSymNode)


def capture(model: torch.nn.Module, call: Call, training: bool, loss_index: int | None = None) -> Program:
    """No memory is allocated, and the model is left as it was.

    `loss_index` is where an earlier trace found the loss: for a batch of one, other outputs are scalars too.
    """
    names = state_names(model)
    with _explained(model):
        with suppress(fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            return _record(Recorder(), model, names, call, training, loss_index)
        return _record(SymbolicRecorder(), model, names, call, training, loss_index)


def _record(
    recorder: Recorder,
    model: torch.nn.Module,
    names: Mapping[Any, list[str]],
    call: Call,
    training: bool,
    loss_index: int | None,
) -> Program:
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(inlined_control_flow(recorder))
        stack.enter_context(recorder.faking())
        for tensor, aliases in names.items():
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            recorder.add_state(tensor, Value(dense_layout(tensor), None, tuple(aliases), is_parameter))
        inputs = {name: recorder.add_input(name, tensor) for name, tensor in call.tensors.items()}
        args, kwargs = call.with_tensors({name: fake for name, (_, fake) in inputs.items()}).arguments()
        stack.enter_context(_standing_in(model, recorder))
        stack.enter_context(neutral_ops(recorder))
        stack.enter_context(recorder)

        output, gradients = model(*args, **kwargs), []
        if training:
            output, loss_index = _find_loss(output, loss_index)
            gradients = _run_backward(output, recorder)
        leaves, structure = pytree.tree_flatten(output)
        outputs = [recorder.output(leaf) for leaf in leaves]
        _store_reassigned_buffers(model, names, recorder)
    input_ops = {name: op for name, (op, _) in inputs.items()}
    program = Program(recorder.ops, input_ops, recorder.state, outputs, structure, training, loss_index)
    recorder.finish(program, gradients)
    return program


@contextmanager
def _standing_in(model: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    """Swap the model's state for its stand-ins, and tell the recorder which module is running."""
    paths = {id(module): path for path, module in model.named_modules()}
    saved = [(module, dict(vars(module))) for module in model.modules()]

    def enter(module: torch.nn.Module, *_: Any) -> None:
        recorder.modules.append(paths.get(id(module), recorder.modules[-1]))

    def leave(*_: Any) -> None:
        recorder.modules.pop()

    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(leave, always_call=True),
    ):
        try:
            for module, attributes in saved:
                # Copies, so that what `forward` stores in the module, a cache say, is thrown away.
                vars(module).update({k: v.copy() for k, v in attributes.items() if type(v) in (list, dict)})
                for table in ("_parameters", "_buffers"):
                    vars(module)[table] = {k: recorder.stand_ins.get(t) for k, t in attributes[table].items()}
            yield
        finally:
            for module, attributes in saved:
                vars(module).clear()
                vars(module).update(attributes)


def _find_loss(output: Any, expected: int | None) -> tuple[torch.Tensor, int | None]:
    """The entry called `loss`, else the first scalar. Without one, the outputs' means stand in."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    leaves = pytree.tree_leaves(output if named is None else named)
    trained = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    }
    if not trained:
        raise LaplacerError("no output depends on a trainable weight. Unfreeze one, or use training=False.")
    if scalars := [
        i for i, leaf in trained.items() if symbolic_shapes.statically_known_true(leaf.numel() == 1)
    ]:
        index = min(scalars, key=lambda i: (i != expected, trained[i].dim()))
        return trained[index], index
    first, *others = trained.values()
    return sum((leaf.mean() for leaf in others), first.mean()), None


def _run_backward(loss: torch.Tensor, recorder: Recorder) -> list[tuple[Value, Ref]]:
    # A weight that the model also holds in a plain list reaches autograd as itself.
    weights = [weight for weight in (*recorder.stand_ins.values(), *recorder.met) if weight.requires_grad]
    weights = [weight for weight in weights if recorder.ref(weight).value.is_parameter]
    recorder.backward = True
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    recorder.backward = False
    pairs = zip(weights, gradients, strict=True)
    return [(recorder.ref(weight).value, recorder.ref(grad)) for weight, grad in pairs if grad is not None]


def _store_reassigned_buffers(
    model: torch.nn.Module, names: Mapping[Any, list[str]], recorder: Recorder
) -> None:
    """`self.average = ...` in `forward` becomes a write into the buffer."""
    now = dict(model.named_buffers(remove_duplicate=False))
    for tensor, aliases in names.items():
        before = recorder.stand_ins[tensor]
        for name in aliases:
            if now.get(name, before) is not before:
                if now[name].shape != before.shape:
                    raise LaplacerError(f"buffer {name} changes its shape. Give it its final shape at first.")
                recorder.modules.append(name.rpartition(".")[0])
                before.detach().copy_(now[name].detach())


@contextmanager
def _explained(model: torch.nn.Module) -> Iterator[None]:
    """Turn a failure inside the model into a refusal that names the model's own line."""
    try:
        with ExitStack() as stack:
            for name in _NOISY_LOGS:
                stack.enter_context(patch.object(logging.getLogger(name), "disabled", True))
            yield
    except Exception as error:
        if isinstance(error, _NEEDS_A_VALUE):
            reason = (
                "it needs a tensor's value, as a data-dependent branch, `int()` or `float()` does, and a "
                "plan holds one fixed list of ops. Use torch.where, state what holds with torch._check, or "
                "decide outside the model."
            )
        elif isinstance(error, fake_tensor.DynamicOutputShapeException):
            reason = f"the size of {error.func}'s result is data-dependent. Use a mask of fixed size."
        elif isinstance(error, LaplacerError):
            reason = str(error)
        else:
            first_line = str(error).strip().partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line}\nCheck that the model runs on these arguments."
        raise LaplacerError(f"cannot trace {type(model).__name__}{_own_line(error)}: {reason}") from error


def _own_line(error: Exception) -> str:
    libraries = [
        Path(torch.__file__).parent,
        Path(__file__).parent,
        Path(traceback.__file__).with_name("contextlib.py"),
    ]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f" at {frame.filename}, line {frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return ""
