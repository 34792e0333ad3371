"""Generation by a transformers model, called as `generate` calls it and with the cache that it makes."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.calls import Call, parameters_of, without_adapters
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.generation.traces import GenerationTrace, LayerCache, cached_tokens, step_sizes
from laplacer.sources.tracing.program import Op, Program, Value
from laplacer.sources.tracing.trees import Structure

# All that these hold is either keys and values, or of a fixed size.
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_ATTENDS = ("attention", "bmm", "baddbmm")


def trace_with_cache(model: torch.nn.Module, call: Call, new_tokens: int) -> GenerationTrace:
    samples, prompt = _prompt_shape(model, call, new_tokens)
    settings: dict[str, Any] = {"use_cache": True, "return_dict": True}
    settings |= {"logits_to_keep": 1} if "logits_to_keep" in parameters_of(model) else {}
    found: dict[str, Any] = {}  # the cache, under the name by which the model returns and takes it

    def prefill(*args: Any, **kwargs: Any) -> list[Tensor]:
        output = model(*args, **kwargs | settings)
        found.update({name: item for name, item in output.items() if hasattr(item, "layers")})
        return [output.logits, *_tensors(_checked_cache(found.values(), new_tokens))]

    program, values = _capture(model, call, prefill)
    (name, cache), past = found.popitem(), cached_tokens(prompt, new_tokens)
    middle = _grown(cache, past - prompt)

    def decode(cached: list[Tensor], **kwargs: Any) -> list[Tensor]:
        own = _holding(middle, cached)
        return [model(**kwargs | settings | {name: own}).logits, *_tensors(own)]

    inputs: dict[str, Any] = {"input_ids": torch.empty(samples, 1, dtype=torch.long, device="meta")}
    if "attention_mask" in call.tensors:
        inputs["attention_mask"] = torch.empty(samples, past + 1, dtype=torch.long, device="meta")
    step_call = replace(Call.of(model, (), inputs | {"cached": _tensors(middle)}), autocast=call.autocast)
    with _as_in_eager_mode():
        step = step_sizes(_capture(model, step_call, decode)[0], step_call, samples)
    caches = _layer_caches(program, zip(values, _tensors(_grown(cache, new_tokens)), strict=True))
    return GenerationTrace(program, caches, step, samples, prompt, new_tokens)


def _prompt_shape(model: torch.nn.Module, call: Call, new_tokens: int) -> tuple[int, int]:
    """The number of samples and their length. Refuses a model or a call that cannot generate so much."""
    inner, tensors = without_adapters(model), call.tensors
    refusal = f"cannot honour new_tokens = {new_tokens}: {type(inner).__name__}"
    if not inner.can_generate() or inner.config.is_encoder_decoder:
        raise LaplacerError(f"{refusal} is no decoder-only language model. Leave that out.")
    prompt = next(
        (tensors[name] for name in ("input_ids", "inputs_embeds", "args0") if name in tensors), None
    )
    if prompt is None or prompt.dim() < 2 or "labels" in tensors:
        raise LaplacerError(
            f"{refusal} is called with {list(tensors)}. Give a batch of input_ids and no labels."
        )
    text, (samples, length) = inner.config.get_text_config(decoder=True), prompt.shape[:2]
    limit = getattr(text, "max_position_embeddings", None)
    # Rotary positions go on without end; a learned table does not. The last token is never read.
    if limit and 0 < limit < length + new_tokens - 1 and not getattr(text, "rope_parameters", None):
        raise LaplacerError(
            f"{refusal} has {limit} positions, and the prompt takes {length}. "
            "Lower sequence_length or new_tokens."
        )
    return samples, length


def _checked_cache(found: Iterable[Any], new_tokens: int) -> Any:
    cache = next(iter(found), None)
    unknown = {type(layer).__name__ for layer in cache.layers} - _KNOWN_LAYERS if cache is not None else None
    if unknown or cache is None or not _tensors(cache):
        what = f"a {min(unknown)}" if unknown else "its cache"
        raise LaplacerError(f"it is not known how {what} grows. Leave new_tokens = {new_tokens} out.")
    return cache


def _capture(model: torch.nn.Module, call: Call, run: Callable[..., Any]) -> tuple[Program, list[Value]]:
    """`run` returns the logits and then the cache, whose ops would else be dropped. Only the logits stay."""
    program = capture(model, call, training=False, run=run)
    logits, *cached = program.outputs
    return replace(program, outputs=[logits], output_structure=Structure()), [ref.value for ref in cached]


def _as_in_eager_mode() -> Any:
    """A trace passes for compilation, under which a masked decoding step would repeat its grouped heads."""
    attention = sys.modules.get("transformers.integrations.sdpa_attention")
    name = "is_torchdynamo_compiling"
    return patch.object(attention, name, lambda: False) if hasattr(attention, name) else nullcontext()


def _slots(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where each of the cache's tensors is kept: a dict, and a key of it."""
    for layer in cache.layers:
        for table in (vars(layer), *(item for item in vars(layer).values() if isinstance(item, dict))):
            yield from ((table, key) for key, item in table.items() if isinstance(item, Tensor))


def _tensors(cache: Any) -> list[Tensor]:
    return [table[key] for table, key in _slots(cache)]


def _holding(cache: Any, tensors: list[Tensor]) -> Any:
    """A copy of the cache, with these tensors in the place of its own."""
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    for layer in other.layers:
        vars(layer).update({key: dict(item) for key, item in vars(layer).items() if isinstance(item, dict)})
    for (table, key), tensor in zip(list(_slots(other)), tensors, strict=True):
        table[key] = tensor
    return other


def _grown(cache: Any, tokens: int) -> Any:
    """A copy on the meta device, once it has taken so many more tokens by its own rules."""
    grown = _holding(
        cache, [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in _tensors(cache)]
    )
    for layer in grown.layers:
        if getattr(layer, "keys", None) is not None:
            pair = layer.keys, layer.values
            layer.update(*(each.new_empty(*each.shape[:-2], tokens, each.shape[-1]) for each in pair))
    return grown


def _layer_caches(prefill: Program, cached: Iterable[tuple[Value, Tensor]]) -> list[LayerCache]:
    """`cached` has each tensor as the prefill leaves it, and as it ends. Its module's ops stay with it."""
    own_ops, sizes = defaultdict[str, list[Op]](list), defaultdict[str, list[tuple[int, int]]](list)
    for op in prefill.ops:
        own_ops[op.module].append(op)
        if op.kind == "attention":  # it may be the work of a submodule
            own_ops[op.module.rpartition(".")[0]].append(op)
    for value, last in cached:
        if value.producer and last.dim():  # a scalar only counts tokens
            sizes[value.producer.module].append((last.nbytes, value.layout.nbytes))
    caches = []
    for module, pairs in sizes.items():
        ops = own_ops[module]
        holder = next((op for kind in _ATTENDS for op in ops if op.kind == kind), ops[-1])
        caches.append(LayerCache(holder, ops, *map(sum, zip(*pairs, strict=True))))
    return caches
