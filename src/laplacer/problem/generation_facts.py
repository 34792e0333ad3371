"""What a trace with `new_tokens` found out. Graphs and plans keep it in their `info`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from laplacer.problem.arrays import Floats, floats
from laplacer.problem.files import Column, Record, located, validate
from laplacer.problem.graph_data import GraphData
from laplacer.problem.op_sizes_file import OpSizesRecord
from laplacer.problem.units import Amount

GENERATION, DECODING = "generation", "decoding"  # the keys in `info`


class GenerationFacts(Record):
    """The sizes of a generation job. Amounts are bytes for the whole batch, by the name of the op."""

    samples: PositiveInt
    prompt_length: PositiveInt
    new_tokens: PositiveInt
    cache: dict[str, Amount]  # after the last token. It is part of the op's `state_bytes`
    growth: dict[str, Amount] = Field({})  # of an op's results, from the prefill to the last token


class DecodingStep(Record):
    """One decoding step, at the mean length of the cache. Only the ops that it names run in it."""

    op_sizes: Column[OpSizesRecord]
    sizes_of: dict[str, NonNegativeInt]
    # The FLOPs and bytes of ops that the prefill lacks, each given to an op of the same module.
    more_work: dict[str, tuple[Amount, Amount]] = Field({})


def generation_facts(info: Mapping[str, Any]) -> GenerationFacts | None:
    """`None` for a graph that does not generate."""
    if GENERATION not in info:
        return None
    with located(f"info.{GENERATION}"):
        return validate(GenerationFacts, info[GENERATION])


def cache_bytes(graph: GraphData) -> Floats:
    """By op, the key-value cache that it keeps. This is part of `state_bytes`, and is split as that is."""
    facts = generation_facts(graph.info)
    own = by_op(graph.whole, facts.cache if facts else {}) / graph.replicas
    return floats(np.pad(own, (0, graph.num_ops - len(own))))


def by_op(graph: GraphData, amounts: Mapping[str, float]) -> Floats:
    """Turn amounts by op name into a column of an unsplit graph, with zero for the ops not named."""
    column = np.zeros(graph.num_ops)
    for name in amounts.keys() & graph.op_index.keys():
        column[graph.op_index[name]] = amounts[name]
    return column
