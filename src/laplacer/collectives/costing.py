"""What a collective costs on a cluster, as a schedule of messages or as one call of NCCL."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from laplacer.collectives.nccl import RING_COLLECTIVES, estimate
from laplacer.collectives.schedules import Algorithm, Schedule, amount, check_collective, schedule
from laplacer.collectives.trees import whole_number
from laplacer.collectives.wires import wires_of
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

    If all devices are of known kinds, a ring all-reduce is NCCL's own, whose time is fitted to measurements.
    No tree of single messages beats it. Giving `overhead` or `arithmetic` asks for the messages' cost.
    """

    def __init__(
        self, cluster: Cluster, overhead: float | None = None, arithmetic: float | None = None
    ) -> None:
        _check_cluster(cluster)
        self.cluster, self._links = cluster, cluster.num_links
        self.overhead: Floats = floats([device.launch_overhead for device in cluster.devices])
        rates = floats([(device.memory_bandwidth or np.inf) * device.speed for device in cluster.devices])
        self.arithmetic: Floats = _TOUCHES / rates
        # Whether a ring all-reduce is NCCL's, and so the fastest algorithm.
        self.uses_nccl = overhead is None and arithmetic is None
        self.uses_nccl &= all(device.known_kind for device in cluster.devices)
        if overhead is not None:
            self.overhead[:] = amount("overhead", overhead)
        if arithmetic is not None:
            self.arithmetic[:] = amount("arithmetic", arithmetic)

    def checked(self, devices: Sequence[int] | None) -> Ints:
        """The device of each rank; by default, all of them."""
        return ints(_checked_devices(self.cluster, devices))

    def book(
        self, tasks: TaskGraph, messages: Schedule, nbytes: float, devices: Ints, times: int = 1
    ) -> Booking:
        """Add `times` such collectives. Nothing orders them yet."""
        if not (messages.is_all_reduce and self.uses_nccl):
            return self._book_messages(tasks, messages, nbytes, devices, times)
        if messages.starts_on_all_ranks:
            return self.book_nccl(tasks, "all_reduce", nbytes, devices, times)
        enter, done = self._book_messages(tasks, messages, nbytes, devices, times)
        least = estimate("all_reduce", nbytes, wires_of(self.cluster, tuple(devices.tolist()))).seconds
        floor = tasks.add(np.full((times, 1), least + 2 * self.overhead[devices].max()))
        leave = tasks.add(np.zeros(done.shape))
        for first, then in ((enter, floor), (floor, leave), (done, leave)):
            tasks.chain(first, then)
        return Booking(enter, leave)

    def book_nccl(
        self, tasks: TaskGraph, collective: str, nbytes: float, devices: Ints, times: int = 1
    ) -> Booking:
        """As `book`, for one of `RING_COLLECTIVES` on any devices. It needs no schedule, and adds few tasks.

        It starts when the last rank has entered. It holds each link for as long as its bytes need, and
        ends later by as much as it has to wait for one.
        """
        wires = wires_of(self.cluster, tuple(devices.tolist()))
        seconds, *busy = estimate(collective, nbytes, wires)
        enter, begin = tasks.add(np.zeros((times, len(devices)))), tasks.add(np.zeros((times, 1)))
        end, leave = tasks.add(np.zeros((times, 1))), tasks.add(np.zeros(enter.shape))
        for first, then in ((enter, begin), (begin, end), (end, leave)):
            tasks.chain(first, then)
        for links, hold in zip((wires.local.links, wires.network_links), busy, strict=True):
            transfers = tasks.add(np.full((times, 1), hold), links, delay=seconds - hold)
            tasks.chain(begin, transfers)
            tasks.chain(transfers, end)
        return Booking(enter, leave)

    def _book_messages(
        self, tasks: TaskGraph, messages: Schedule, nbytes: float, devices: Ints, times: int
    ) -> Booking:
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
        name = algorithm.name if isinstance(algorithm, Algorithm) else algorithm
        if self.uses_nccl and (collective, name) == ("all_reduce", "ring"):  # its schedule is slow to make
            whole_number("root", root, 0, len(devices) - 1)
            return nccl_seconds(collective, nbytes, self.cluster, devices=devices.tolist())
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
    Without them, a ring all-reduce on a cluster of known GPUs takes `nccl_seconds`, and a tree takes longer.
    """
    fabric = Fabric(cluster, overhead, arithmetic)
    return fabric.seconds(collective, nbytes, fabric.checked(devices), algorithm, root)


def nccl_seconds(
    collective: str, nbytes: float, cluster: Cluster, *, devices: Sequence[int] | None = None
) -> float:
    """What NCCL takes for an `all_reduce`, `all_gather`, `reduce_scatter` or `send`, on idle links.

    `nbytes` is the whole buffer: an all-gather's output, and a reduce-scatter's input. A send goes from
    the first of two `devices` to the second.
    """
    _check_cluster(cluster)
    check_collective(collective, (*RING_COLLECTIVES, "send"))
    nbytes, ranks = amount("nbytes", nbytes), _checked_devices(cluster, devices)
    if collective != "send":
        return estimate(collective, nbytes, wires_of(cluster, ranks)).seconds
    if len(ranks) != 2:
        raise LaplacerError(f"a send has {len(ranks)} devices. Give devices=[sender, receiver].")
    return float(cluster.latency[ranks] + nbytes / cluster.bandwidth[ranks]) if nbytes else 0.0


def _check_cluster(cluster: Cluster) -> None:
    if not isinstance(cluster, Cluster):
        raise LaplacerError(f"cluster is a {type(cluster).__name__}. Make one with laplacer.load_cluster.")


def _checked_devices(cluster: Cluster, devices: Sequence[int] | None) -> tuple[int, ...]:
    count = cluster.num_devices
    if devices is None:
        return tuple(range(count))
    if not isinstance(devices, Iterable):
        raise LaplacerError(f"devices = {devices!r}. Give a list with the device of each rank.")
    named = [whole_number("device", device, 0, count - 1) for device in devices]
    if len(set(named)) != len(named) or not named:
        raise LaplacerError(f"devices = {named}. Give each rank a device of its own.")
    return tuple(named)
