"""What replicas ask of the batch, the cluster and the cost model."""

from numbers import Integral
from typing import Any

from laplacer.cost.model import CostModel
from laplacer.cost.stream import Simulator
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph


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


def check_stream_model(model: CostModel) -> Simulator:
    """A subclass is refused too: the step of all replicas would ignore its rules."""
    if type(model) is not Simulator:
        raise LaplacerError(
            f"replicas are simulated under the stream model only, and this one is a {type(model).__name__}. "
            "Use cost_model=stream, or a plan without replicas."
        )
    return model
