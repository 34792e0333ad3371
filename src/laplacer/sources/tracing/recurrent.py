"""Tracing `nn.LSTM`, `nn.GRU` and `nn.RNN` as one op for each layer, which on a GPU is one call of cuDNN.

Layers stay apart so that a plan can put them on different devices. Dropout between them is an op of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.aten_calls import aten_op
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.recurrent_kernels import Layer, recurrent, recurrent_backward
from laplacer.sources.tracing.torch_internals import composite_kernel

_GATES = {"lstm": 4, "gru": 3}
_is_fused = ContextVar("is_fused", default=True)


@contextmanager
def recurrent_layers(fused: bool) -> Iterator[None]:
    """Unless `fused`, the traces inside have an op for each gate and step."""
    token = _is_fused.set(fused)
    try:
        yield
    finally:
        _is_fused.reset(token)


def traced_recurrence(recorder: Recorder, kind: str, *args: Any) -> tuple[Tensor, ...]:
    sequence, first_states, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    states = list(first_states) if kind == "lstm" else [first_states]
    sequence, directions = sequence.transpose(0, 1) if batch_first else sequence, 1 + bidirectional
    tensors = [_autocast(tensor) for tensor in (sequence, *states, *weights)] if _can_fuse(sequence) else []
    if not (tensors and _fit_together(kind, tensors, len(states), layers * directions)):
        return composite_kernel(aten_op(f"{kind}.input"))(*args)  # which also says what is wrong with them
    sequence, states, weights = tensors[0], tensors[1 : 1 + len(states)], tensors[1 + len(states) :]
    count, last_states = len(weights) // layers, []
    for number in range(layers):
        sequence = torch.dropout(sequence, dropout, train) if number else sequence
        own = [state.narrow(0, number * directions, directions).contiguous() for state in states]
        inputs = [sequence, *own, *weights[number * count : (number + 1) * count]]
        trained = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs)
        sequence, *last = _FusedLayer.apply(
            recorder, Layer(kind, has_biases, bidirectional, trained), *inputs
        )
        last_states.append(last)
    joined = [torch.cat(each) if layers > 1 else each[0] for each in zip(*last_states, strict=True)]
    return sequence.transpose(0, 1) if batch_first else sequence, *joined


def _can_fuse(sequence: Tensor) -> bool:
    """A model that turns cuDNN off gets PyTorch's own steps, as it would on a GPU."""
    has_sizes = all(type(size) is int and size for size in sequence.shape)
    is_wanted = _is_fused.get() and torch.backends.cudnn.enabled
    return is_wanted and has_sizes and sequence.dim() == 3 and sequence.is_floating_point()


def _fit_together(kind: str, tensors: Sequence[Tensor], states: int, rows: int) -> bool:
    sequence, weight = tensors[0], tensors[1 + states]
    return (
        all(tensor.dtype == sequence.dtype for tensor in tensors)
        and all(
            each.dim() == 3 and each.shape[:2] == (rows, sequence.shape[1]) for each in tensors[1:][:states]
        )
        and weight.shape == (_GATES.get(kind, 1) * tensors[states].shape[2], sequence.shape[2])
    )


def _autocast(tensor: Tensor) -> Tensor:
    """Autocast runs the whole of cuDNN's call in 16 bits."""
    is_cast = torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_cast else tensor


class _FusedLayer(torch.autograd.Function):
    """Saves what cuDNN saves: the inputs, the output and a reserve space."""

    @staticmethod
    def forward(context: Any, recorder: Recorder, layer: Layer, *inputs: Tensor) -> Any:
        sequence, states = inputs[0], inputs[1 : 1 + layer.states]
        shapes = [
            (*sequence.shape[:2], len(states[0]) * states[0].shape[2]),
            *(each.shape for each in states),
        ]
        with recorder.paused():
            results = [sequence.new_empty(shape) for shape in (*shapes, layer.reserve_shape(inputs))]
        *results, reserve = recorder.record(layer.kind, recurrent, [list(inputs)], {"layer": layer}, results)
        context.recorder, context.layer, context.op = recorder, layer, recorder.ops[-1]
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs, results[0], reserve)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        (*inputs, output, reserve), recorder, layer = context.saved_tensors, context.recorder, context.layer
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(gradients, inputs, layer)
        if (maker := recorder.ref(reserve).value.producer) is not context.op:
            maker.follows = context.op  # a checkpoint's second run: its reserve space cannot be copied
        with recorder.paused():
            pairs = zip(inputs, layer.trained, strict=True)
            results = [each.new_empty(each.shape) if is_trained else None for each, is_trained in pairs]
        arguments, kind = (list(gradients), inputs, output, reserve), f"{layer.kind}_backward"
        return None, None, *recorder.record(kind, recurrent_backward, arguments, {"layer": layer}, results)


def _differentiable_gradients(gradients: Sequence[Any], inputs: list[Tensor], layer: Layer) -> list[Any]:
    """Gradients that can be differentiated again, as for a gradient penalty.

    cuDNN has no second derivative, so the layer runs again step by step.
    """
    inputs = [tensor.view_as(tensor) for tensor in inputs]  # a tensor may be given twice
    results = composite_kernel(aten_op(f"{layer.kind}.input"))(*layer.arguments(inputs))
    outputs, given = zip(
        *(pair for pair in zip(results, gradients, strict=True) if pair[1] is not None), strict=True
    )
    trained = [tensor for tensor, is_trained in zip(inputs, layer.trained, strict=True) if is_trained]
    found = iter(torch.autograd.grad(outputs, trained, given, create_graph=True, allow_unused=True))
    return [next(found) if is_trained else None for is_trained in layer.trained]
