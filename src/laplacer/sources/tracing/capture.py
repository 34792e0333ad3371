"""Running a model once on fake tensors, forward and backward, to get its `Program`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.attribute_reads import Reads
from laplacer.sources.tracing.autocast import autocast_rules
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.control_flow import inlined_control_flow
from laplacer.sources.tracing.experts import mark_routing
from laplacer.sources.tracing.failures import explained
from laplacer.sources.tracing.mask_checks import answering_mask_checks
from laplacer.sources.tracing.neutral_ops import neutral_ops
from laplacer.sources.tracing.program import Program, Ref, Value
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.side_effects import SideEffects
from laplacer.sources.tracing.stand_ins import StandIns
from laplacer.sources.tracing.symbolic import SymbolicRecorder
from laplacer.sources.tracing.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    disable_dispatch_modes,
)
from laplacer.sources.tracing.trees import dotted, flatten

LOSS_SCALE = "loss_scale"  # the name of the op that applies it, which no plan has
UNSCALED = (
    "under float16 autocast, small gradients underflow unless the loss is scaled. "
    'Set `placed.grad_scaler` to a torch.amp.GradScaler, or trace with autocast="bfloat16".'
)


def capture(
    model: torch.nn.Module,
    call: Call,
    training: bool,
    loss_index: int | None = None,
    run: Callable[..., Any] | None = None,
) -> Program:
    """Record the model's `Program`. No memory is allocated, and the model is left as it was.

    `loss_index` is where an earlier trace found the loss: for a batch of one, other outputs are scalars too.
    `run` takes the call's arguments in the model's place, and calls the model itself.
    """
    run = model if run is None else run
    with explained(model):
        with suppress(DataDependentOutputException, DynamicOutputShapeException):
            return record_call(Recorder(), model, run, call, training, loss_index)
        return record_call(SymbolicRecorder(), model, run, call, training, loss_index)


def record_call(
    recorder: Recorder,
    model: torch.nn.Module,
    run: Callable[..., Any],
    call: Call,
    training: bool,
    loss_index: int | None,
) -> Program:
    caveats, side_effects = list[str](), SideEffects(model)
    reads: Reads = {}

    def on_lower_precision(dtype: torch.dtype) -> None:
        if dtype == torch.float16 and training and call.loss_scale is None:
            recorder.caveats[UNSCALED] = None

    with ExitStack() as stack:
        stack.callback(lambda: caveats.extend([*side_effects.undo(recorder, reads), *recorder.caveats]))
        stack.enter_context(disable_dispatch_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(inlined_control_flow(recorder))
        stack.enter_context(recorder.faking())
        stand_ins = StandIns(model, recorder)
        inputs = {name: recorder.add_input(name, tensor) for name, tensor in call.tensors.items()}
        args, kwargs = call.with_tensors({name: fake for name, (_, fake) in inputs.items()}).arguments()
        stack.enter_context(stand_ins.swapped_in())
        stack.enter_context(neutral_ops(recorder))
        stack.enter_context(autocast_rules(call.autocast.rules, on_lower_precision, recorder.caveats))
        checks = stack.enter_context(answering_mask_checks(recorder, call.tensors, call.mask_answers))
        reads = stack.enter_context(side_effects.noting_reads())
        stack.enter_context(recorder)

        with call.autocast.region():
            output, gradients = run(*args, **kwargs), []
        if training:
            output, loss_index = _find_loss(output, loss_index, caveats)
            gradients = _run_backward(output, call.loss_scale, stand_ins.weights, recorder)
        leaves, structure = flatten(output)
        outputs = [recorder.output(leaf) for _, leaf in leaves]
        stand_ins.store_reassigned()
    input_ops = {name: op for name, (op, _) in inputs.items()}
    program = Program(
        recorder.ops, input_ops, recorder.state, outputs, structure, loss_index, caveats, reads, checks
    )
    mark_routing(model, program.ops)
    recorder.finish(program, gradients)
    return program


def _find_loss(output: Any, expected: int | None, caveats: list[str]) -> tuple[torch.Tensor, int | None]:
    """The loss and its index: the entry called `loss`, or else the first scalar.

    Without either, the sum of the outputs' means stands in, and the index is `None`.
    """
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    leaves = flatten(output if named is None else named)[0]
    trained = {
        i: leaf for i, (_, leaf) in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    }
    if not trained:
        raise LaplacerError("no output depends on a trainable weight. Unfreeze one, or use training=False.")
    scalars = [i for i, leaf in trained.items() if statically_known_true(leaf.numel() == 1)]
    if not scalars:
        first, *others = trained.values()
        return sum((leaf.mean() for leaf in others), first.mean()), None
    index = min(scalars, key=lambda i: (i != expected, trained[i].dim()))
    path = leaves[index][0]
    # In a tuple the loss comes first by custom. Among names, the order means nothing.
    if sum(not trained[i].dim() for i in scalars) > 1 and any(isinstance(key, str) for key in path):
        caveats.append(
            f"of its several scalar outputs, only {dotted(path)!r} is trained on. "
            "Return the one to minimise under the name `loss`."
        )
    return trained[index], index


def _run_backward(
    loss: torch.Tensor, scale: torch.Tensor | None, weights: dict[torch.Tensor, Value], recorder: Recorder
) -> list[tuple[Value, Ref]]:
    # A weight that the model also holds in a plain list reaches autograd as itself.
    fakes = {real: recorder.stand_ins[real] for real in recorder.met}
    weights = weights | {real: weights[fake] for real, fake in fakes.items() if fake in weights}
    recorder.backward = True
    start = torch.ones_like(loss)
    if scale is not None:
        start.mul_(scale)
        recorder.ops[-1].name = LOSS_SCALE
    gradients = torch.autograd.grad(loss, list(weights), start, allow_unused=True)
    recorder.backward = False
    pairs = zip(weights.values(), gradients, strict=True)
    return [(weight, recorder.ref(gradient)) for weight, gradient in pairs if gradient is not None]
