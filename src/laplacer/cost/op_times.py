"""How long each op takes on each device: measured, from the model of a GPU, or from the roofline."""

from dataclasses import fields
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laplacer.cost.gpu.estimate import covered_ops, estimate
from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Cluster, Device, Graph
from laplacer.problem.arrays import Bools, Floats, floats
from laplacer.problem.kinds import measured_kinds, suggest_kind

_MOST_COLUMNS = 8  # past this, devices that differ only in speed share one


class OpTimes(NamedTuple):
    """Devices that compute alike share a column, so a thousand of them cost as little as one.

    Usually op `i` takes `seconds[i, column_of[d]]` on device `d`. If devices of different speeds share
    a column, `speed` is not empty. Then, with `work, short, long = terms[i, column_of[d]]`, it takes

        min(work / speed[d] + short, work / speed[d] / parts + long)

    The first of the two is for an op no longer than its launch, which splitting the batch does not shorten.
    """

    seconds: Floats  # (ops, columns), on the column's fastest device
    column_of: NDArray[np.uint32]  # (devices,)
    speed: Floats  # (devices,)
    terms: Floats  # (ops, columns, 3)
    parts: float  # of the batch

    @classmethod
    def listed(cls, seconds: ArrayLike, column_of: ArrayLike) -> "OpTimes":
        """Times that hold as they are for every device of their column."""
        return cls(floats(seconds), np.array(column_of, np.uint32), np.zeros(0), np.zeros((0, 0, 3)), 1.0)

    @property
    def is_scaled(self) -> bool:
        return len(self.speed) > 0

    def of(self, ops: np.ndarray) -> "OpTimes":
        """The rows of these ops."""
        return self._replace(
            seconds=self.seconds[ops], terms=self.terms[ops] if self.is_scaled else self.terms
        )

    def on(self, devices: np.ndarray) -> Floats:
        """Each op's time on a device. The last axis of `devices` is the op, or has length 1."""
        cells = np.arange(len(self.seconds)), self.column_of[devices]
        if not self.is_scaled:
            return floats(self.seconds[cells])
        work, short, long = (self.terms[..., term][cells] for term in range(3))
        scaled = work / self.speed[devices]
        return floats(np.minimum(scaled + short, scaled / self.parts + long))

    def by_device(self) -> Floats:
        """`(ops, devices)`, which can be large."""
        return self.on(np.arange(len(self.column_of))[:, None]).T

    def sums(self, starts: np.ndarray, devices: np.ndarray) -> Floats:
        """The time of runs of ops that begin at `starts`. The last axis of `devices` is the run."""
        cells = np.arange(len(starts)), self.column_of[devices]
        if not self.is_scaled:
            return floats(np.add.reduceat(self.seconds, starts)[cells])
        work, long = (np.add.reduceat(self.terms[..., term], starts)[cells] for term in (0, 2))
        return floats(
            work / self.speed[devices] / self.parts + long - self._unspent_launches(starts, devices)
        )

    def _unspent_launches(self, starts: np.ndarray, devices: np.ndarray) -> Floats:
        """What `sums` would count too much for short ops. An op is short from some speed on."""
        work, short, long = np.moveaxis(self.terms, -1, 0)
        ops, columns = np.nonzero(long > short)
        launch, saved = (long - short)[ops, columns], work[ops, columns] * (1 - 1 / self.parts)
        speeds, width = np.sort(self.speed), self.seconds.shape[1]
        stride, run = len(speeds) + 1, np.searchsorted(starts, ops, side="right") - 1
        # Sorted by run, column and that speed, the short ops of a run on a device are one slice.
        keys = (run * width + columns) * stride + np.searchsorted(speeds, saved / launch)
        by_key, speed = np.argsort(keys), self.speed[devices]
        first = (np.arange(len(starts)) * width + self.column_of[devices]) * stride
        begin, end = np.searchsorted(keys[by_key], [first, first + np.searchsorted(speeds, speed) + 1])
        launches, savings = (np.append(0, np.cumsum(values[by_key])) for values in (launch, saved))
        return floats(launches[end] - launches[begin] - (savings[end] - savings[begin]) / speed)

    def totals(self) -> Floats:
        """The time of all ops on each device."""
        if not self.is_scaled:
            return floats(self.seconds.sum(axis=0)[self.column_of])
        return self.sums(np.zeros(1, int), np.arange(len(self.speed))[:, None]).ravel()

    def slowdowns(self) -> Floats:
        """How many times longer than `seconds` each device takes over all ops. For one op, an estimate."""
        listed = self.seconds.sum(axis=0)[self.column_of]
        return floats(np.divide(self.totals(), listed, out=np.ones(len(listed)), where=listed > 0))


def op_times(graph: Graph, cluster: Cluster) -> OpTimes:
    devices, column_of = distinct_devices(cluster, {"memory", "host", "host_overhead"})
    if len(devices) > _MOST_COLUMNS:
        return _by_speed(graph, cluster)
    return OpTimes.listed(np.column_stack([_times_on(graph, device) for device in devices]), column_of)


def by_group(graph: Graph, seconds: Floats) -> Floats:
    """Sum times of shape `(ops, columns)` to `(groups, columns)`."""
    return floats(np.column_stack([graph.per_group(column) for column in seconds.T]))


def distinct_devices(cluster: Cluster, ignored: set[str]) -> tuple[list[Device], list[int]]:
    """One device for each column, and each device's column."""
    keys = list(map(attrgetter(*(f.name for f in fields(Device) if f.name not in ignored)), cluster.devices))
    devices = dict(zip(keys, cluster.devices, strict=True))
    columns = {key: column for column, key in enumerate(devices)}
    return list(devices.values()), [columns[key] for key in keys]


def _by_speed(graph: Graph, cluster: Cluster) -> OpTimes:
    ignored = {"memory", "host", "host_overhead", "speed"}
    if not (graph.kind_seconds or np.isnan(graph.seconds).any()):  # every op has one measured time
        ignored |= {"kind", "flops", "half_flops", "memory_bandwidth"}
    (devices, column_of), parts = distinct_devices(cluster, ignored), graph.microbatches * graph.replicas
    terms = np.stack([np.column_stack(_terms_on(graph, device)) for device in devices], axis=1)
    speed = floats([device.speed for device in cluster.devices])
    times = OpTimes(np.empty(terms.shape[:2]), np.array(column_of, np.uint32), speed, terms, float(parts))
    for column in range(len(devices)):
        fastest = np.where(times.column_of == column, speed, 0).argmax()
        times.seconds[:, column] = times.on(np.array([fastest]))
    return times


def _times_on(graph: Graph, device: Device) -> Floats:
    work, short, long = _terms_on(graph, device)
    scaled = work / device.speed
    return floats(np.minimum(scaled + short, scaled / (graph.microbatches * graph.replicas) + long))


def measured_seconds(graph: Graph, device: Device) -> Floats:
    """Each op's measured time for the whole batch at speed 1, or NaN if it was not measured."""
    seconds = graph.seconds
    for kind in measured_kinds(device.kind, device.flops, graph.kind_seconds):
        seconds = np.where(np.isnan(graph.kind_seconds[kind]), seconds, graph.kind_seconds[kind])
    return seconds


def _terms_on(graph: Graph, device: Device) -> tuple[Floats, Floats, Floats]:
    """`work`, `short` and `long`, as `OpTimes` defines them. A measured time has its launch in it."""
    work, parts = measured_seconds(graph, device), graph.microbatches * graph.replicas
    unmeasured, has_work = np.isnan(work), (graph.flops > 0) | (graph.bytes_moved > 0)
    if unmeasured.any():
        work = np.where(unmeasured, _roofline(graph, device, unmeasured, has_work), work)
    short = device.launch_overhead * (unmeasured & has_work)
    long = np.maximum(short, device.launch_overhead * (1 - 1 / parts))
    if (sheet := device.datasheet) and (modelled := unmeasured & covered_ops(graph, device)).any():
        cost = estimate(graph, sheet)
        work = np.where(modelled, cost.seconds * parts, work)
        short, long = (np.where(modelled, cost.launches * device.launch_overhead, t) for t in (short, long))
    return work, floats(short), floats(long)


def _roofline(graph: Graph, device: Device, needed: Bools, has_work: Bools) -> Floats:
    """The slower of computing and moving the bytes. An op that does neither is free."""
    for measured in graph.kind_seconds.values():
        if (unknown := needed & ~has_work & (measured > 0)).any():
            raise LaplacerError(
                f"op {graph.op_names[unknown.argmax()]!r} was measured on other kinds of device than "
                f"{device.kind!r} and has no FLOPs. {suggest(device.kind, graph.kind_seconds)}"
            )
    if not (needed & has_work).any():
        return np.zeros(graph.num_ops)
    if device.flops is None or device.memory_bandwidth is None:
        raise LaplacerError(
            f"{graph.name} has no measured times for device kind {device.kind!r}. Give that device `flops` "
            f"and `memory_bandwidth`, or name a known kind. {suggest_kind(device.kind)}"
        )
    rate = np.where(graph.half, device.half_flops or device.flops, device.flops)
    return floats(np.maximum(graph.flops / rate, graph.bytes_moved / device.memory_bandwidth))
