"""Dividing the batch among replicas and micro-batches."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.batch_facts import batch_facts

Rows = Sequence[Sequence[range]]  # the samples of each part, by replica and then by micro-batch


def share_out(size: int, replicas: int, microbatches: int, fewest: int = 1) -> Rows:
    """Divide `size` samples as evenly as possible, with at least `fewest` in a part.

    A short batch leaves the last replicas and micro-batches out.
    """

    def cut(rows: range, count: int) -> list[range]:
        count = max(min(count, len(rows) // fewest), 1)
        sizes = [len(rows) // count + (part < len(rows) % count) for part in range(count)]
        return [rows[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    shares = [cut(share, microbatches) for share in cut(range(size), replicas)]
    return shares + [[]] * (replicas - len(shares))


def check_replicas(graph: Graph, cluster: Cluster, replicas: Any, microbatches: int = 1) -> int:
    batch, devices = graph.whole.batch_size, cluster.num_devices
    if isinstance(replicas, bool) or not isinstance(replicas, Integral) or not 1 <= int(replicas) <= devices:
        raise LaplacerError(
            f"replicas = {replicas!r}. Give 'auto', or a whole number from 1 to {devices}: the devices of "
            f"{cluster.name}."
        )
    if batch and batch % (int(replicas) * microbatches):
        each = f" of {microbatches} micro-batches each" * (microbatches > 1)
        valid = [count for count in range(1, devices + 1) if batch % (count * microbatches) == 0]
        remedy = f"Choose replicas from {valid}" if valid else "Choose other micro-batches"
        raise LaplacerError(
            f"{replicas} replicas{each} do not divide the batch of {batch}. {remedy}, or another batch."
        )
    return int(replicas)


def most_parts(graph: Graph) -> float:
    facts = batch_facts(graph.info)
    if not (facts and graph.batch_size):
        return float("inf")
    return max(graph.batch_size // facts.fewest_samples, 1)


def check_parts(graph: Graph, microbatches: int, replicas: int) -> None:
    """Refuse a split that the traced model cannot run."""
    facts, parts = batch_facts(graph.info), microbatches * replicas
    if facts and parts > 1:
        facts.refuse_if_meaningless(graph.name)
    if graph.batch_size and graph.batch_size >= parts > most_parts(graph):
        raise LaplacerError(
            f"a batch of {graph.batch_size} in {parts} parts leaves {graph.name}'s batch norm one value "
            f"to normalize. Use at most {most_parts(graph)} micro-batches and replicas in all."
        )
