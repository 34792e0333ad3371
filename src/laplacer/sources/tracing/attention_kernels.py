"""The functions that the ops `attention` and `attention_backward` call when a plan runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

_FORWARD_PASS = "laplacer_forward_pass"  # an attribute of the tensor that stands for the log-sum-exp


class _ForwardPass(NamedTuple):
    output: Tensor  # with autograd's record of the kernel that made it
    inputs: list[Tensor]  # those that get gradients
    is_lean: bool  # whether that record holds no more than the plan counts


def attention(*inputs: Any, gradients: int = 0, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Attend. `inputs` are the query, key, value and mask, and the first `gradients` of them are trained.

    Each device's kernel saves something else, so autograd's record of it travels with the second result. That
    has the size of the log-sum-exp which CUDA's kernels save, and no values.
    """
    if not (gradients or _needs_repeated_heads(inputs[0], inputs[1], inputs[2], inputs[3], options)):
        return scaled_dot_product_attention(*inputs, **options), None
    forward = _forward_pass(inputs, gradients, options)
    if not gradients:
        return forward.output, None
    saved = inputs[0].new_empty(inputs[0].shape[:-1], dtype=torch.float32)
    if forward.is_lean:
        setattr(saved, _FORWARD_PASS, forward)
    return forward.output.detach(), saved


def attention_backward(gradient: Tensor, *inputs: Any, gradients: int, **options: Any) -> tuple[Tensor, ...]:
    """The gradients of attention. `inputs` are the forward op's inputs, and then its results.

    If autograd's record did not come with those, the forward pass runs again on the same seed.
    """
    forward = getattr(inputs[-1], _FORWARD_PASS, None) or _forward_pass(inputs[:4], gradients, options)
    if forward.is_lean and (node := _only_node(forward)):  # starting autograd's engine takes ten ops' time
        return node(gradient)[:3]
    return torch.autograd.grad(forward.output, forward.inputs, gradient, retain_graph=forward.is_lean)


def _only_node(forward: _ForwardPass) -> Any:
    """The kernel's backward node, if its gradients go straight to the query, the key and the value."""
    node = forward.output.grad_fn
    reached = [getattr(edge, "variable", None) for edge, _ in node.next_functions[:3]] if node else []
    return node if list(map(id, reached)) == list(map(id, forward.inputs)) else None


def _forward_pass(inputs: tuple[Any, ...], gradients: int, options: dict[str, Any]) -> _ForwardPass:
    with torch.set_grad_enabled(bool(gradients)):
        leaves: list[Any] = [each if each is None else each.detach() for each in inputs]
        query, key, value, mask = leaves
        trained = [tensor.requires_grad_() for tensor in leaves[:gradients]]
        if repeats := _needs_repeated_heads(query, key, value, mask, options):
            key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        output = scaled_dot_product_attention(query, key, value, mask, **options)
    # The CPU has no fused kernel for dropout or a trained mask, and would keep all the scores.
    is_fused = output.grad_fn is not None and "ScaledDotProduct" in output.grad_fn.name()
    return _ForwardPass(output, trained, is_fused and not repeats)


def _needs_repeated_heads(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> bool:
    """Whether keys and values must be repeated for each query head.

    In torch 2.13, CUDA's memory-efficient kernel takes no grouped heads.
    """
    if not query.is_cuda or query.shape[1] == key.shape[1]:
        return False
    settings = options["dropout_p"], options["is_causal"], True
    return not can_use_flash_attention(SDPAParams(query, key, value, mask, *settings))
