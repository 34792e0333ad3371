"""Data-parallel replicas of one placement: step time, memory, lower bound and plan."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.collectives import Algorithm, Choice, choose, schedule
from laplacer.collectives.costing import Fabric
from laplacer.cost.layouts import Layout, replica_cluster, replica_graph, seat_rules
from laplacer.cost.model import CostModel
from laplacer.cost.op_times import op_times
from laplacer.cost.replica_step import ReplicaStep, algorithm_of, simulate_replicas
from laplacer.cost.stream import Simulator
from laplacer.cost.timeline import Timeline
from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.replication import Reduction
from laplacer.problem.units import format_bytes

_MOST_BUCKETS = 32  # per seat, if gradients are spread evenly
_SMALLEST_BUCKET = 2**20
_USUAL_MESSAGES = 2**18  # in a step: a reduction with more is not tried
_MOST_MESSAGES = 2**23
_TREES = ("knomial", "hierarchical")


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


class Replicas:
    """Copies of one placement on the rows of `layout`, each with an equal share of the batch.

    Placers search `simulator`, the stream model of one replica with a device for each seat and
    with room set aside for the reduction. The methods here take that replica's timeline.
    """

    def __init__(self, graph: Graph, cluster: Cluster, layout: Layout, microbatches: int = 1) -> None:
        check_replicas(graph, cluster, len(layout), microbatches)
        self.graph, self.cluster, self.layout = graph.whole, cluster, ints(layout)
        self.fabric, self._share = Fabric(cluster), replica_graph(graph, len(layout))
        seconds, column_of = op_times(self.graph, cluster)
        self._device_seconds = seconds.sum(axis=0)[column_of]
        gradients = float(self.graph.gradient_bytes.sum())
        finest = max(gradients / self.layout.shape[1] / _MOST_BUCKETS, _SMALLEST_BUCKET)
        self._finest_bucket = 2 ** math.ceil(math.log2(finest))
        memory = cluster.memory[self.layout].min(axis=0)
        memory = np.maximum(memory - 2 * min(self._finest_bucket, gradients), 1.0)
        self.simulator = Simulator(
            replace(self._share, **seat_rules(self.graph, self.layout)).split_batch(microbatches),
            replica_cluster(cluster, self.layout, self._device_seconds, memory),
        )
        self._seconds, self._column_of = op_times(self.simulator.graph, cluster)

    def step(self, alone: Timeline, reduction: Reduction) -> ReplicaStep:
        if self._messages(alone, reduction) > _MOST_MESSAGES:
            raise LaplacerError(
                f"buckets of {format_bytes(reduction.bucket_bytes)} make over {_MOST_MESSAGES:,} messages "
                "in a step, which is past the limit. Use larger buckets or segments, or fewer replicas."
            )
        return simulate_replicas(alone, self._seconds, self._column_of, self.fabric, self.layout, reduction)

    def reductions(self, alone: Timeline) -> Iterator[Reduction]:
        """Bucket sizes, each with the best tree and the best ring for the seat with most gradients.

        The likeliest comes first. There is always one, and each has room for its buffers.
        """
        gradients, found = self._gradients(alone), False
        devices = tuple(self.layout[:, gradients.argmax()].tolist())
        spare = self.cluster.memory[self.layout] - self._replica_peaks(alone)
        sizes = dict.fromkeys(math.ceil(min(self._finest_bucket * s, gradients.max())) for s in (1, 4, 16))
        for size in filter(None, sizes):
            choices = [_best_of(_TREES, size, self.cluster, devices)]
            if 2 * len(devices) ** 2 * gradients.sum() / size <= _USUAL_MESSAGES:
                choices.append(_best_of(("ring",), size, self.cluster, devices))
            for choice in sorted(choices, key=lambda choice: choice.seconds):
                reduction = _reduction(size, choice.algorithm)
                roomy = (self._buffers(alone, reduction) <= spare).all()
                if roomy and self._messages(alone, reduction) <= _USUAL_MESSAGES:
                    found = True
                    yield reduction
        if not found:  # segments so small that all children's together fit the room set aside
            size = next(iter(sizes)) or _SMALLEST_BUCKET
            segment = size // math.ceil(math.log2(max(len(devices), 2)))
            yield _reduction(size, Algorithm("binomial", 2, max(segment, 1)))

    @cached_property
    def bound(self) -> float:
        """No plan with this many replicas and micro-batches is faster, on whichever devices."""
        alone = Simulator(self._share, self.cluster, self.simulator.graph.microbatches).bound
        work = len(self.layout) * self._seconds.min(axis=1).sum() / self.cluster.num_devices
        return max(alone, float(work))

    def plan(self, alone: Timeline, reduction: Reduction) -> Plan:
        """Raises `NoFitError` if it does not fit. Devices are the whole cluster's."""
        graph, cluster, layout, order = self.graph, self.cluster, self.layout, alone.order
        step, buffers = self.step(alone, reduction), self._buffers(alone, reduction)
        peaks = self._by_device(self._replica_peaks(alone) + buffers)
        if (peaks > cluster.memory).any():
            device = int((peaks - cluster.memory).argmax())
            raise NoFitError(
                f"the plan does not fit: device {device} needs {format_bytes(peaks[device])} and has "
                f"{format_bytes(cluster.memory[device])}. Move ops off it."
            )
        if (barred := ~self.simulator.tables.allowed[alone.graph.group_of, alone.device]).any():
            name = alone.graph.op_names[barred.argmax()]
            raise NoFitError(f"op {name!r} may not run where the plan has it. Move it or lift the rule.")
        by_column = np.array(
            [np.bincount(alone.device, column, layout.shape[1]) for column in self._seconds.T]
        )
        return Plan(
            op_names=tuple(alone.graph.op_names[op] for op in order.tolist()),
            devices=ints(layout[0, alone.device[order]]),
            microbatch=ints(order // graph.num_ops),
            microbatches=alone.graph.microbatches,
            replica_devices=layout.tolist(),
            reduction=reduction if step.buckets else None,
            step_time=step.step_time,
            lower_bound=step.step_time if math.isclose(step.step_time, self.bound) else self.bound,
            peak_memory=peaks.tolist(),
            timeline_peak_memory=self._by_device(step.first.peak_memory[layout[0]] + buffers).tolist(),
            busy_seconds=self._by_device(
                by_column[self._column_of[layout], np.arange(layout.shape[1])]
            ).tolist(),
            device_memory=cluster.memory.tolist(),
            device_kinds=[device.kind for device in cluster.devices],
            single_device_time=float(self._device_seconds.min()),
            details={"reduction_tail_seconds": step.step_time - step.compute_time},
            graph_name=graph.name,
            graph_fingerprint=graph.fingerprint,
            graph_info=graph.info,
            cluster_name=cluster.name,
            cluster_fingerprint=cluster.fingerprint,
        )

    def _by_device(self, values: ArrayLike) -> Floats:
        spread = np.zeros(self.cluster.num_devices)
        spread[self.layout] = values
        return spread

    def _gradients(self, alone: Timeline) -> Floats:
        return np.bincount(alone.device, alone.graph.gradient_bytes, self.layout.shape[1]).astype(float)

    def _replica_peaks(self, alone: Timeline) -> Floats:
        assignment = np.zeros((1, alone.graph.num_groups), int)
        assignment[0, alone.graph.group_of] = alone.device
        peaks: Floats = self.simulator.peak_memory(assignment, alone.order)[0]
        return peaks

    def _schedules(self, alone: Timeline, reduction: Reduction) -> Iterator[tuple[int, float, float, Any]]:
        """Each seat that has gradients, its count of buckets, and its largest one's bytes and messages."""
        for seat, total in enumerate(self._gradients(alone).tolist()):
            if size := min(total, reduction.bucket_bytes):
                hosts = self.cluster.host_of[self.layout[:, seat]].tolist()
                yield seat, total / size, size, schedule("all_reduce", size, hosts, algorithm_of(reduction))

    def _messages(self, alone: Timeline, reduction: Reduction) -> float:
        return sum(count * len(messages.step) for _, count, _, messages in self._schedules(alone, reduction))

    def _buffers(self, alone: Timeline, reduction: Reduction) -> Floats:
        """Shaped as the layout: one bucket, and the most pieces that arrive to be added in one step."""
        buffers = np.zeros(self.layout.shape)
        for seat, _, size, messages in self._schedules(alone, reduction):
            arriving = np.zeros((messages.step.max(initial=0) + 1, messages.ranks))
            np.add.at(arriving, (messages.step, messages.target), messages.combines)
            buffers[:, seat] = size * (1 + arriving.max(axis=0) / messages.pieces)
        return buffers


@lru_cache(maxsize=64)
def _best_of(among: tuple[str, ...], nbytes: int, cluster: Cluster, devices: tuple[int, ...]) -> Choice:
    return choose("all_reduce", nbytes, cluster, among=among, devices=devices)


def _reduction(bucket_bytes: int, algorithm: Algorithm) -> Reduction:
    name: Any = "binomial" if (algorithm.name, algorithm.radix) == ("knomial", 2) else algorithm.name
    return Reduction(bucket_bytes, name, algorithm.radix, algorithm.segment_bytes)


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
