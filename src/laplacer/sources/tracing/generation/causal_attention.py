"""Generation by any model whose attention is PyTorch's: each causal attention keeps its keys and values."""

import math

import torch

from laplacer.errors import LaplacerError
from laplacer.problem.op_sizes import OpSizes
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.generation.traces import GenerationTrace, LayerCache, cached_tokens, step_sizes
from laplacer.sources.tracing.program import Op, Program


def trace_without_cache(model: torch.nn.Module, call: Call, new_tokens: int) -> GenerationTrace:
    """A decoding step is the model on one token, but with attention over all the tokens before it."""
    prefill = capture(model, call, training=False)
    attentions = [op for op in prefill.ops if _is_causal(op)]
    if len(lengths := {op.args[1].layout.shape[2] for op in attentions}) != 1:
        found = f"attends over {sorted(lengths)} tokens" if lengths else "has no fused causal self-attention"
        raise LaplacerError(
            f"cannot honour new_tokens = {new_tokens}: {type(model).__name__} {found}. Give a decoder that "
            "calls scaled_dot_product_attention on its prompt with is_causal=True, or leave that out."
        )
    samples, prompt = attentions[0].args[0].layout.shape[0], lengths.pop()
    caches = [
        LayerCache(op, [], sum(ref.layout.nbytes for ref in op.args[1:3]) // prompt * (prompt + new_tokens))
        for op in attentions
    ]
    one_token = _with_one_token(prefill, call, prompt)
    step = step_sizes(capture(model, one_token, training=False), one_token, samples)
    names, keys = {op.name for op in attentions}, cached_tokens(prompt, new_tokens) + 1
    step |= {op: _over_keys(row, keys) for op, row in step.items() if op.name in names}
    return GenerationTrace(prefill, caches, step, samples, prompt, new_tokens)


def _is_causal(op: Op) -> bool:
    """A mask on self-attention is taken for a causal one, since a trace does not have its values."""
    if op.kind != "attention":
        return False
    query, key, _, mask = op.args
    return query.layout.shape[2] == key.layout.shape[2] and bool(op.kwargs["is_causal"] or mask)


def _with_one_token(prefill: Program, call: Call, prompt: int) -> Call:
    batch = find_batch(prefill, call)
    axes, shortened = batch.axes if batch else {}, {}
    for name, tensor in call.tensors.items():
        own = axes[name].dim if name in axes else None
        dims = [dim for dim, size in enumerate(tensor.shape) if size == prompt and dim != own]
        # A mask has the length twice. The width of embeddings equals it only by chance.
        dims = dims[:1] if tensor.is_floating_point() and tensor.dim() == 3 else dims
        shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
        shortened[name] = tensor.new_empty(shape, device="meta")
    return call.with_tensors(shortened)


def _over_keys(attention: OpSizes, keys: int) -> OpSizes:
    query, key, value = attention.operands[:3]
    key, value = (each._replace(shape=(*each.shape[:2], keys, each.shape[3])) for each in (key, value))
    return attention._replace(
        operands=(query, key, value),
        attributes=tuple(pair for pair in attention.attributes if pair[0] != "is_causal"),
        flops=2.0 * math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1]),
    )
