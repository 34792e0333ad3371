"""Which counts of micro-batches and replicas a traced model allows."""

from numbers import Integral
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.placers.options.spending import is_auto
from laplacer.problem import Graph
from laplacer.problem.batch_facts import Split, batch_facts


def allowed_counts(graph: Graph, microbatches: Any, replicas: Any) -> tuple[Any, Any]:
    """An open count becomes 1 where a split would change the result. One that makes no sense is refused."""
    if (facts := batch_facts(graph.info)) is None:
        return microbatches, replicas
    parts = 1
    for count in (microbatches, replicas):
        parts *= int(count) if isinstance(count, Integral) else 1
    if parts > 1:
        facts.refuse_if_meaningless(graph.name)
    if graph.batch_size and graph.batch_size >= parts > most_parts(graph):
        raise LaplacerError(
            f"a batch of {graph.batch_size} in {parts} parts leaves {graph.name}'s batch norm one value "
            f"to normalize. Use at most {most_parts(graph)} micro-batches and replicas in all."
        )
    if facts.split is Split.EXACT:
        return microbatches, replicas
    return 1 if is_auto(microbatches) else microbatches, 1 if is_auto(replicas) else replicas


def most_parts(graph: Graph) -> float:
    facts = batch_facts(graph.info)
    if not (facts and graph.batch_size):
        return float("inf")
    return max(graph.batch_size // facts.fewest_samples, 1)
