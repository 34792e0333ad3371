"""Tracing for `new_tokens`: the prefill, the key-value cache that it starts, and one decoding step."""

import torch

from laplacer.sources.checkpoint_names import is_hugging_face
from laplacer.sources.tracing.calls import Call, without_adapters
from laplacer.sources.tracing.generation.causal_attention import trace_without_cache
from laplacer.sources.tracing.generation.traces import GenerationTrace
from laplacer.sources.tracing.generation.transformers_cache import trace_with_cache


def trace_generation(model: torch.nn.Module, call: Call, new_tokens: int) -> GenerationTrace:
    trace = trace_with_cache if is_hugging_face(without_adapters(model)) else trace_without_cache
    return trace(model, call, new_tokens)
