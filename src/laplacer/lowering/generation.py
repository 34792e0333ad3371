"""A graph with `new_tokens` is the prefill. The steps that follow run the same ops on one token."""

from dataclasses import replace

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, floats, ints
from laplacer.problem.files import located, validate
from laplacer.problem.generation_facts import DECODING, DecodingStep, by_op, cache_bytes, generation_facts
from laplacer.problem.op_sizes import NO_SIZES, OpSizes

__all__ = ["cache_bytes", "decoding_graph"]


def decoding_graph(graph: Graph) -> Graph:
    """The same ops, groups, edges and state, with the work and the tensors of one decoding step.

    The cache is at its mean length. Times are estimated, even if those of the prefill were measured.
    """
    whole, facts = graph.whole, generation_facts(graph.info)
    if facts is None or DECODING not in graph.info:
        raise LaplacerError(f"{graph.name} is no prefill, so it has no decoding step. Trace with new_tokens.")
    step = _decoding_step(graph)
    rows = tuple(row.as_sizes() for row in step.op_sizes)
    sizes_of = ints([step.sizes_of.get(name, NO_SIZES) for name in whole.op_names])
    flops, bytes_moved = (
        floats([*(getattr(row, amount) for row in rows), 0])[sizes_of]
        + by_op(whole, {name: work[place] for name, work in step.more_work.items()})
        for place, amount in enumerate(("flops", "bytes_moved"))
    )
    # A tensor shrinks as its op's results do. An input, which has no sizes, shrinks to one token.
    before, after = _written(whole.op_sizes)[whole.sizes_of], _written(rows)[sizes_of]
    producer, is_read = whole.tensor_producer, np.bincount(whole.read_tensor, minlength=whole.num_tensors) > 0
    sized = whole.tensor_bytes * after[producer] / before[producer].clip(1)
    tensor_bytes = np.where(before[producer] > 0, sized, whole.tensor_bytes / facts.prompt_length)
    is_past_the_window = ~is_read & (cache_bytes(whole)[producer] > 0)
    return replace(
        whole,
        op_sizes=rows,
        sizes_of=sizes_of,
        flops=flops,
        bytes_moved=bytes_moved,
        seconds=np.where((flops > 0) | (bytes_moved > 0), np.nan, 0.0),
        kind_seconds={},
        tensor_bytes=np.where(is_past_the_window, 0.0, tensor_bytes),
        info={key: value for key, value in whole.info.items() if key not in (DECODING, "profile")},
    ).split_batch(graph.microbatches)


def _decoding_step(graph: Graph) -> DecodingStep:
    with located(f"info.{DECODING}"):
        step = validate(DecodingStep, graph.info[DECODING])
        if (last := max(step.sizes_of.values(), default=-1)) >= len(step.op_sizes):
            raise LaplacerError(f"op_sizes has no row {last}. Trace the model again.")
    return step


def _written(rows: tuple[OpSizes, ...]) -> Floats:
    """The bytes of each row's results, and a last entry of 0 for ops without sizes."""
    return floats([*(sum(result.nbytes for result in row.results if result) for row in rows), 0])
