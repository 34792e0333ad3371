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
    """The step of all replicas would ignore what a subclass overrides, so that is refused too."""
    if not isinstance(model, Simulator):
        raise LaplacerError(
            f"replicas are simulated under the stream model only, and this one is {model.name!r}. "
            "Use cost_model=stream, or a plan without replicas."
        )
    changed = model._overrides.names - {"op_seconds"}  # which counts only if it changes the tables
    if model.tables is not model._given_tables:
        changed |= {"op_seconds"}
    if changed:
        raise LaplacerError(
            f"replicas are simulated under the stream model only, and {type(model).__name__} overrides its "
            f"{' and '.join(sorted(changed))}. Use cost_model=stream, or a plan without replicas."
        )
    return model
