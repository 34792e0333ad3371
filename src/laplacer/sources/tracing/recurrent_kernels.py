"""The functions that a recurrent layer's op and its backward op call when a plan runs.

They go through `torch.lstm` and its like, so each device picks the kernel that it picks for `nn.LSTM`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cudnn import rnn as cudnn_rnn
from torch.utils.weak import WeakIdKeyDictionary

from laplacer.problem.earlier_plans import RECURRENT
from laplacer.sources.tracing.torch_internals import can_flatten_for_cudnn, flatten_for_cudnn, run_backward

RECURRENT_BACKWARD = tuple(f"{kind}_backward" for kind in RECURRENT)
_FORWARD_PASS = "laplacer_forward_pass"  # an attribute of the tensor that stands for the reserve space
_flattened = WeakIdKeyDictionary()  # by a layer's first weight: where all its weights were put


@dataclass(frozen=True)
class Layer:
    """One recurrent layer. Its inputs are a (length, batch, width) sequence, its first states and weights."""

    kind: str
    has_biases: bool
    bidirectional: bool
    trained: tuple[bool, ...]  # for each input, whether it gets a gradient

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        """The arguments of `torch.lstm` and its like.

        cuDNN saves for a backward pass only in training mode.
        """
        states, weights = inputs[1:3] if self.states == 2 else inputs[1], inputs[1 + self.states :]
        return (
            inputs[0],
            states,
            weights,
            self.has_biases,
            1,
            0.0,
            any(self.trained),
            self.bidirectional,
            False,
        )

    def reserve_shape(self, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        """An estimate of what a kernel saves: each step's gates and one state more."""
        gates, width = len(inputs[1 + self.states]), inputs[self.states].shape[2]
        return *inputs[0].shape[:2], (1 + self.bidirectional) * (gates + width)


class _ForwardPass(NamedTuple):
    results: Sequence[Tensor]  # with autograd's record of the kernel that made them
    trained: tuple[Tensor, ...]
    lasts: bool = False  # for more than one backward pass


def recurrent(inputs: Sequence[Tensor], *, layer: Layer) -> Sequence[Tensor | None]:
    """The outputs, the last states, and a tensor that stands for the kernel's reserve space.

    That one has no memory. Autograd's record of the call travels with it, and holds the real space.
    """
    forward = _forward_pass(inputs, layer)
    if not forward.trained:
        return *forward.results, None
    return *map(Tensor.detach, forward.results), _reserve(inputs, layer, forward)


def recurrent_backward(
    gradients: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    output: Tensor,
    reserve: Tensor,
    *,
    layer: Layer,
) -> list[Tensor | None]:
    """The gradient of each input. `output` is an argument because autograd's record holds it until now."""
    forward = vars(reserve).get(_FORWARD_PASS) or _forward_pass(inputs, layer)
    if not forward.lasts:
        vars(reserve).pop(_FORWARD_PASS, None)
    given = [pair for pair in zip(forward.results, gradients, strict=True) if pair[1] is not None]
    outputs, their_gradients = zip(*given, strict=True)
    found = iter(run_backward(outputs, their_gradients, forward.trained, forward.lasts))
    results, seen = list[Tensor | None](), set[int]()
    for tensor, is_trained in zip(inputs, layer.trained, strict=True):
        gradient = next(found) if is_trained else None
        if is_trained and gradient is None:
            gradient = torch.zeros_like(tensor)
        elif gradient is not None and type(gradient) is Tensor:  # the two biases may be given one tensor
            gradient = gradient.clone() if gradient.data_ptr() in seen else gradient
            seen.add(gradient.data_ptr())
        results.append(gradient)
    return results


def lasting_reserve(inputs: Sequence[Tensor], *, layer: Layer) -> Tensor:
    """A reserve space that serves any number of backward passes, for timing them."""
    return _reserve(inputs, layer, _forward_pass(inputs, layer)._replace(lasts=True))


def _reserve(inputs: Sequence[Tensor], layer: Layer, forward: _ForwardPass) -> Tensor:
    reserve = torch.empty(layer.reserve_shape(inputs), dtype=inputs[0].dtype, device="meta")
    setattr(reserve, _FORWARD_PASS, forward)
    return reserve


def _forward_pass(inputs: Sequence[Tensor], layer: Layer) -> _ForwardPass:
    first = 1 + layer.states
    if _goes_to_cudnn(inputs[0]):
        inputs = [*inputs[:first], *_in_one_piece(inputs[first:], inputs[1:first], layer)]
    if not any(layer.trained):
        return _ForwardPass(getattr(torch, layer.kind)(*layer.arguments(inputs)), ())
    leaves = [
        tensor.detach().requires_grad_(each) for tensor, each in zip(inputs, layer.trained, strict=True)
    ]
    with torch.enable_grad():
        results = getattr(torch, layer.kind)(*layer.arguments(leaves))
    return _ForwardPass(results, tuple(leaf for leaf in leaves if leaf.requires_grad))


def _goes_to_cudnn(tensor: Tensor) -> bool:
    is_real = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cuda
    return is_real and torch.backends.cudnn.is_acceptable(tensor) and can_flatten_for_cudnn()


def _in_one_piece(weights: Sequence[Tensor], states: Sequence[Tensor], layer: Layer) -> Sequence[Tensor]:
    """The weights in one buffer, as cuDNN wants them.

    Parameters move there once, as `flatten_parameters` moves them. Others, such as casts, are copied.
    """
    if _flattened.get(weights[0]) == list(map(Tensor.data_ptr, weights)):
        return weights
    are_distinct = len(set(weights)) == len(weights)
    is_own = are_distinct and all(isinstance(each, torch.nn.Parameter) for each in weights)
    if not is_own:
        weights = [weight.new_empty(0).set_(weight) for weight in weights]  # type: ignore[call-overload]
    output_width, width = states[0].shape[2], states[-1].shape[2]
    flatten_for_cudnn(
        list(weights),
        len(weights) // (1 + layer.bidirectional),
        weights[0].shape[1],
        cudnn_rnn.get_cudnn_mode(layer.kind.upper()),
        width,
        0 if output_width == width else output_width,
        1,
        False,
        layer.bidirectional,
    )
    if is_own:
        _flattened[weights[0]] = list(map(Tensor.data_ptr, weights))
    return weights
