"""What a schedule of messages costs on a cluster."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from laplacer.collectives.schedules import Algorithm, Schedule, amount, schedule
from laplacer.collectives.trees import whole_number
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.timing import TaskGraph

_TOUCHES = 3  # adding two buffers reads both and writes one
# A device's resources: its processor, then a local and a network port out, then the same two in.
_OUT, _IN, _PER_DEVICE = 1, 3, 5


class Booking(NamedTuple):
    """The tasks at which each rank enters and leaves each collective, `(times, ranks)`."""

    enter: Ints
    leave: Ints


class Fabric:
    """A cluster as messages see it. Its resources are numbered with the cluster's links first.

    A message costs its sender `overhead`. It then holds its link, the sender's port and the
    receiver's port for bytes / bandwidth, and arrives one latency later. It costs its receiver
    `overhead`, and `arithmetic` per byte if it is combined. So latencies overlap, as in LogGP.
    A device has ports for its own host and ports for the network.
    """

    def __init__(
        self, cluster: Cluster, overhead: float | None = None, arithmetic: float | None = None
    ) -> None:
        if not isinstance(cluster, Cluster):
            raise LaplacerError(
                f"cluster is a {type(cluster).__name__}. Make one with laplacer.load_cluster."
            )
        self.cluster, self._links = cluster, cluster.num_links
        self.overhead: Floats = floats([device.launch_overhead for device in cluster.devices])
        rates = floats([(device.memory_bandwidth or np.inf) * device.speed for device in cluster.devices])
        self.arithmetic: Floats = _TOUCHES / rates
        if overhead is not None:
            self.overhead[:] = amount("overhead", overhead)
        if arithmetic is not None:
            self.arithmetic[:] = amount("arithmetic", arithmetic)

    def checked(self, devices: Sequence[int] | None) -> Ints:
        """The device of each rank; by default, all of them."""
        count = self.cluster.num_devices
        if devices is None:
            return ints(range(count))
        if not isinstance(devices, Iterable):
            raise LaplacerError(f"devices = {devices!r}. Give a list with the device of each rank.")
        named = [whole_number("device", device, 0, count - 1) for device in devices]
        if len(set(named)) != len(named) or not named:
            raise LaplacerError(f"devices = {named}. Give each rank a device of its own.")
        return ints(named)

    def book(
        self, tasks: TaskGraph, messages: Schedule, nbytes: float, devices: Ints, times: int = 1
    ) -> Booking:
        """Add `times` such collectives. Nothing orders them yet."""
        cluster, step, size = self.cluster, messages.step, nbytes / messages.pieces
        source, target, each = devices[messages.source], devices[messages.target], np.ones((times, 1))
        remote = cluster.host_of[source] != cluster.host_of[target]
        sender, receiver = self._links + _PER_DEVICE * source, self._links + _PER_DEVICE * target
        combining = messages.combines * size * self.arithmetic[target]

        begun = tasks.add(np.zeros((times, step.max(initial=-1) + 2, messages.ranks)))
        sends = tasks.add(each * self.overhead[source], sender)
        transfers = tasks.add(
            each * size / cluster.bandwidth[source, target],
            *(cluster.link_of[source, target], sender + _OUT + remote, receiver + _IN + remote),
            delay=cluster.latency[source, target],
        )
        receipts = tasks.add(each * (self.overhead[target] + combining), receiver)

        tasks.chain(begun[:, :-1], begun[:, 1:])
        tasks.chain(begun[:, step, messages.source], sends)
        tasks.chain(begun[:, step, messages.target], transfers)
        tasks.chain(sends, transfers)
        tasks.chain(transfers, receipts)
        tasks.chain(transfers, begun[:, step + 1, messages.source])
        tasks.chain(receipts, begun[:, step + 1, messages.target])
        return Booking(begun[:, 0], begun[:, -1])

    def seconds(
        self, collective: str, nbytes: float, devices: Ints, algorithm: Algorithm | str, root: int
    ) -> float:
        tasks, hosts = TaskGraph(), self.cluster.host_of[devices].tolist()
        self.book(tasks, schedule(collective, nbytes, hosts, algorithm, root), nbytes, devices)
        return float(tasks.run()[1].max())


def cost(
    collective: str,
    nbytes: float,
    cluster: Cluster,
    algorithm: Algorithm | str,
    *,
    devices: Sequence[int] | None = None,
    root: int = 0,
    overhead: float | None = None,
    arithmetic: float | None = None,
) -> float:
    """Simulated seconds until the last rank is done, with rank i on `devices[i]`.

    `overhead` is seconds per message at each end, by default the device's launch overhead.
    `arithmetic` is seconds per byte combined, by default three passes over the device's memory.
    """
    fabric = Fabric(cluster, overhead, arithmetic)
    return fabric.seconds(collective, nbytes, fabric.checked(devices), algorithm, root)
