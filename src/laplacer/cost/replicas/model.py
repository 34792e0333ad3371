"""The step time, memory, lower bound and plan of all replicas together."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from laplacer.collectives.costing import Fabric
from laplacer.cost.op_times import op_times
from laplacer.cost.plans import check_rules, new_plan, overflow_error
from laplacer.cost.replicas.checks import check_replicas
from laplacer.cost.replicas.gradients import Gradients, HasTime, reserved_bytes
from laplacer.cost.replicas.layouts import DeviceGrid, dp_group_rules, replica_cluster
from laplacer.cost.replicas.step import ReplicaStep, simulate_replicas
from laplacer.cost.stream import Simulator
from laplacer.cost.timeline import Timeline
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.microbatches import replica_share
from laplacer.problem.replication import Reduction
from laplacer.problem.units import format_bytes

_MOST_MESSAGES = 2**23


class Replicas:
    """Copies of one placement on the rows of `layout`, each with an equal share of the batch.

    Placers search `simulator`, the stream model of one replica with a device for each data-parallel group and
    with room set aside for the reduction. The methods here take that replica's timeline.
    """

    def __init__(self, graph: Graph, cluster: Cluster, layout: DeviceGrid, microbatches: int = 1) -> None:
        check_replicas(graph, cluster, len(layout), microbatches)
        self.graph, self.cluster, self.layout = graph.whole, cluster, ints(layout)
        self.fabric, self._share = Fabric(cluster), replica_share(graph.whole, len(layout))
        self._device_seconds = op_times(self.graph, cluster).totals()
        memory = cluster.memory[self.layout].min(axis=0) - reserved_bytes(self.graph, self.layout)
        self.simulator = Simulator(
            replace(self._share, **dp_group_rules(self.graph, self.layout)).split_batch(microbatches),
            replica_cluster(cluster, self.layout, self._device_seconds, np.maximum(memory, 1.0)),
        )
        self._times = op_times(self.simulator.graph, cluster)

    def step(self, alone: Timeline, reduction: Reduction) -> ReplicaStep:
        if self._gradients(alone).messages(reduction) > _MOST_MESSAGES:
            raise LaplacerError(
                f"buckets of {format_bytes(reduction.bucket_bytes)} make over {_MOST_MESSAGES:,} messages "
                "in a step, which is past the limit. Use larger buckets or segments, or fewer replicas."
            )
        return simulate_replicas(alone, self._times, self.fabric, self.layout, reduction)

    def step_seconds(self, alone: Timeline) -> float:
        """Roughly how long `step` takes, apart from the gradients' messages."""
        return 1.5e-6 * len(self.layout) * len(alone.transfers.tensor)

    def reductions(self, alone: Timeline, has_time: HasTime = lambda seconds: True) -> Iterator[Reduction]:
        """The reductions worth trying, the likeliest first."""
        spare = self.cluster.memory[self.layout] - self._replica_peaks(alone)
        return self._gradients(alone).reductions(spare, has_time)

    @cached_property
    def bound(self) -> float:
        """No plan with this many replicas and micro-batches is faster, on whichever devices."""
        alone = Simulator(self._share, self.cluster, self.simulator.graph.microbatches)._bound
        work = len(self.layout) * self._times.seconds.min(axis=1).sum() / self.cluster.num_devices
        return max(alone, float(work))

    def plan(self, alone: Timeline, reduction: Reduction, step: ReplicaStep | None = None) -> Plan:
        """Raises `NoFitError` if it does not fit. Devices are the whole cluster's."""
        graph, cluster, layout = alone.graph, self.cluster, self.layout
        step, buffers = step or self.step(alone, reduction), self._gradients(alone).buffers(reduction)
        peaks, device_of = self._by_device(self._replica_peaks(alone) + buffers), layout[0, alone.device]
        check_rules(graph, self.simulator.tables.obeyed(_assignment(alone))[graph.group_of], device_of)
        if (peaks > cluster.memory).any():
            raise overflow_error(cluster, peaks)
        by_dp_group, busy = np.argsort(alone.device, kind="stable"), np.zeros(layout.shape)
        dp_groups, starts = np.unique(alone.device[by_dp_group], return_index=True)
        busy[:, dp_groups] = self._times.of(by_dp_group).sums(starts, layout[:, dp_groups])
        plan = new_plan(
            graph,
            cluster,
            device_of,
            alone.order,
            step_time=step.step_time,
            bound=self.bound,
            replica_devices=layout.tolist(),
            reduction=reduction if step.buckets else None,
            peak_memory=peaks.tolist(),
            timeline_peak_memory=self._by_device(step.first.peak_memory[layout[0]] + buffers).tolist(),
            busy_seconds=self._by_device(busy).tolist(),
            single_device_time=float(self._device_seconds.min()),
            details={"reduction_tail_seconds": step.step_time - step.compute_time},
        )
        return replace(plan, graph_fingerprint=self.graph.fingerprint)

    def _gradients(self, alone: Timeline) -> Gradients:
        return Gradients(alone, self.cluster, self.layout)

    def _by_device(self, values: ArrayLike) -> Floats:
        spread = np.zeros(self.cluster.num_devices)
        spread[self.layout] = values
        return spread

    def _replica_peaks(self, alone: Timeline) -> Floats:
        peaks: Floats = self.simulator.peak_memory(_assignment(alone)[None], alone.order)[0]
        return peaks


def _assignment(alone: Timeline) -> Ints:
    assignment = np.zeros(alone.graph.num_groups, np.int32)
    assignment[alone.graph.group_of] = alone.device
    return assignment


def replay(plan: Plan, graph: Graph, cluster: Cluster) -> tuple[Replicas, Timeline, Reduction]:
    """A saved plan with replicas, as `Replicas.step` and `Replicas.plan` take it."""
    layout: Ints = ints(plan.replica_devices or [range(plan.num_devices)])
    if layout.max() >= cluster.num_devices:
        raise LaplacerError(
            f"the plan uses device {layout.max()}, and {cluster.name} has only {cluster.num_devices}. "
            "Choose a larger cluster, or place the graph again."
        )
    assignment, order = plan.resolve(graph)
    model = Replicas(graph, cluster, layout, plan.microbatches)
    alone = model.simulator.timeline((assignment[:, None] == layout[0]).argmax(axis=1), order)
    return model, alone, plan.reduction or next(model.reductions(alone))


def rescore_replicas(plan: Plan, graph: Graph, cluster: Cluster) -> Plan:
    """The same placement, replicas and reduction, with every figure computed afresh."""
    model, alone, reduction = replay(plan, graph, cluster)
    return model.plan(alone, reduction)
