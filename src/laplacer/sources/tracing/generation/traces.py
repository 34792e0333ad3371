"""A traced prefill and decoding step, and what they add to the prefill's graph."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.generation_facts import DECODING, GENERATION, GenerationFacts, by_op
from laplacer.problem.op_sizes import NO_SIZES, UNKNOWN_BATCH, OpSizes
from laplacer.problem.op_sizes_file import sizes_as_json
from laplacer.sources.tracing import op_costs
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.batching.dims import BatchDims
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import INPUT, Op, Program
from laplacer.sources.tracing.sizes import sizes_of

_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")


class LayerCache(NamedTuple):
    holder: Op  # the attention that reads it
    users: list[Op]  # these share a device with it
    nbytes: float  # once the last token is out
    prefill_bytes: float = 0.0  # more than that, if the prompt is longer than a sliding window


@dataclass
class GenerationTrace:
    prefill: Program
    caches: list[LayerCache]
    step: dict[Op, OpSizes]
    samples: int
    prompt_length: int
    new_tokens: int

    def added_to(self, graph: Graph) -> Graph:
        """The prefill's graph, with the cache as state and the decoding step in its `info`."""
        cache = {layer.holder.name: layer.nbytes for layer in self.caches}
        sizes = {name: row for op, row in self.step.items() if (name := self._namesake(op, graph))}
        facts = GenerationFacts(
            samples=self.samples,
            prompt_length=self.prompt_length,
            new_tokens=self.new_tokens,
            cache=cache,
            growth=self._growth(graph, sizes),
        )
        rows: dict[OpSizes, int] = {}
        decoding = {
            "sizes_of": {name: rows.setdefault(row, len(rows)) for name, row in sizes.items()},
            "op_sizes": _as_lists(list(map(sizes_as_json, rows))),
            "more_work": self._more_work(graph, sizes),
        }
        groups = graph.group_of.copy()
        for layer in self.caches:
            users = [graph.op_index[op.name] for op in (layer.holder, *layer.users)]
            groups[np.isin(groups, groups[users])] = groups[users[0]]
        # A sliding window keeps the whole prompt to the prefill's end, as a tensor that nothing reads.
        longer = [layer for layer in self.caches if layer.prefill_bytes > layer.nbytes]
        tensors: dict[str, list[Any]] = {
            "tensor_producer": [graph.op_index[layer.holder.name] for layer in longer],
            "tensor_bytes": [layer.prefill_bytes - layer.nbytes for layer in longer],
            "tensor_batch_dim": [0 if self.samples > 1 else UNKNOWN_BATCH for _ in longer],
        }
        columns: dict[str, Any] = {
            key: [*getattr(graph, key).tolist(), *more] for key, more in tensors.items()
        }
        info = {
            **graph.info,
            "new_tokens": self.new_tokens,
            GENERATION: facts.model_dump(),
            DECODING: decoding,
        }
        state_bytes = graph.state_bytes + by_op(graph, cache)
        return replace(graph, **columns, group_of=groups, state_bytes=state_bytes, info=info)

    def _namesake(self, op: Op, graph: Graph) -> str | None:
        """The prefill's op that corresponds to an op of the decoding step, if there is one.

        A linear layer runs as `mm` or `bmm` by its input's strides, which differ for a single token.
        """
        if op.name in graph.op_index:
            return op.name
        other = {"mm": f"{op.module}/bmm", "bmm": f"{op.module}/mm"}.get(op.kind)
        is_free = other in graph.op_index and all(each.name != other for each in self.step)
        return other if is_free and op.name == f"{op.module}/{op.kind}" else None

    def _growth(self, graph: Graph, sizes: dict[str, OpSizes]) -> dict[str, float]:
        """The extra bytes of each op whose result grows with the cache, at the last token.

        Those are the results that are larger for one token than for the whole prompt.
        """
        last = self.prompt_length + self.new_tokens
        to_the_last = last / (cached_tokens(self.prompt_length, self.new_tokens) + 1)
        growth = {}
        for name, row in sizes.items():
            own = graph.sizes_of[graph.op_index[name]]
            if own != NO_SIZES and _written(row) > (in_prefill := _written(graph.op_sizes[own])):
                growth[name] = _written(row) * to_the_last - in_prefill
        return growth

    def _more_work(self, graph: Graph, sizes: dict[str, OpSizes]) -> dict[str, list[float]]:
        """An op that the prefill lacks adds to the largest one of its module, or of the module before."""
        largest: dict[str, str] = {}
        for name in sorted(graph.op_names, key=lambda name: sizes[name].bytes_moved if name in sizes else 0):
            largest[graph.modules[graph.op_index[name]]] = name
        more: dict[str, list[float]] = {}
        name = graph.op_names[0]
        for op, row in self.step.items():
            name = largest.get(op.module, name)
            if not self._namesake(op, graph):
                flops, nbytes = more.get(name, (0.0, 0.0))
                more[name] = [flops + row.flops, nbytes + row.bytes_moved]
        return more


def cached_tokens(prompt_length: int, new_tokens: int) -> int:
    """The number of tokens in the cache before the middle decoding step."""
    return prompt_length + (new_tokens - 1) // 2


def step_sizes(step: Program, call: Call, samples: int) -> dict[Op, OpSizes]:
    dims = BatchDims(find_batch(step, call))
    sizes = {op: sizes_of(op, op_costs.flops(op) or 0, dims) for op in step.ops if op.kind != INPUT}
    return {
        op: _with_chosen_experts(row, samples) if op.kind in _GROUPED_PRODUCTS else row
        for op, row in sizes.items()
    }


def _with_chosen_experts(product: OpSizes, tokens: int) -> OpSizes:
    """A few tokens leave most experts unread. Each token is taken to choose its own at random."""
    rows, weights, *rest = product.operands
    if len(weights.shape) != 3:
        return product
    experts = weights.shape[0]
    chosen = round(experts * (1 - max(1 - rows.shape[0] / tokens / experts, 0) ** tokens))
    weights = weights._replace(shape=(max(chosen, 1), *weights.shape[1:]))
    return product._replace(operands=(rows, weights, *rest))


def _written(row: OpSizes) -> float:
    return sum(result.nbytes for result in row.results if result)


def _as_lists(item: Any) -> Any:
    """Turn tuples into lists, so that `info` is the same after it has been through a file."""
    if isinstance(item, dict):
        return {key: _as_lists(value) for key, value in item.items()}
    return list(map(_as_lists, item)) if isinstance(item, list | tuple) else item
