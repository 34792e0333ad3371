"""The host as a resource: its threads issue ops, one after another, in the plan's order."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.host_times import copy_issue_seconds, host_overhead, issue_seconds
from laplacer.jit import step
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, floats
from laplacer.timing import hold


class Host(NamedTuple):
    """Threads are numbered after the devices, so that one array says when each of them is free."""

    seconds: Floats  # (ops,) to issue each, on the slowest host; empty if the host is not counted
    copy_seconds: float  # more for each input that must be copied to the op's device
    pace: Floats  # (devices,) the share of those times that each device's host takes
    thread_of: NDArray[np.uint32]  # (devices,)
    threads: int

    @classmethod
    def of(cls, graph: Graph, cluster: Cluster) -> "Host":
        seconds, devices = issue_seconds(graph, cluster), cluster.num_devices
        if not seconds.any():
            return cls.none(devices)
        threads = 1 if cluster.processes == "one" else devices
        thread_of = (devices + np.arange(devices) % threads).astype(np.uint32)
        overheads = floats([host_overhead(device) for device in cluster.devices])
        return cls(seconds, copy_issue_seconds(cluster), overheads / overheads.max(), thread_of, threads)

    @classmethod
    def none(cls, devices: int) -> "Host":
        return cls(np.zeros(0), 0.0, np.zeros(devices), np.zeros(devices, np.uint32), 0)

    def least_seconds(self, threads: int | None = None) -> float:
        """The least time for which the busiest of so many threads issues ops. By default, all count."""
        return float(self.seconds.sum() * self.pace.min()) / max(threads or self.threads, 1)


@step
def issue_time(host: Host, op: int, device: int, copies: int) -> Any:
    return (host.seconds[op] + copies * host.copy_seconds) * host.pace[device]


@step
def issue(host: Host, free: Floats, op: int, device: int, copies: int, ready: float) -> Any:
    """Issuing an op holds its device's thread. Returns when the op has been issued."""
    return hold(free, host.thread_of[device], ready, issue_time(host, op, device, copies))
