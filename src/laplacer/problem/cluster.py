"""Devices and the links between them."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import yaml

from laplacer.errors import LaplacerError, printable, suggest
from laplacer.problem.arrays import Floats, Ints, floats, number_by_first
from laplacer.problem.cluster_description import Description
from laplacer.problem.cluster_warnings import is_called_by_user, likely_mistakes, unitless_figures, warn
from laplacer.problem.cluster_wiring import wire
from laplacer.problem.device import Device
from laplacer.problem.files import PathLike, validate, write_atomic
from laplacer.problem.hardware import MAX_DEVICES
from laplacer.problem.kinds import read_gpu_name

FORMAT, VERSION = "laplacer-cluster", 2
PROCESSES = ("one", "per_device")


class Cluster:
    """Devices and links, given with the keys of a cluster file.

        Cluster(devices=[{"count": 4, "memory": "16 GiB"}], link={"bandwidth": "12 GB/s"})

    `link` joins every ordered pair, `network` replaces it between hosts, and each entry of
    `links` replaces both for the pairs that it names. The result is three square arrays:
    `latency`, `bandwidth`, and `link_of`, in which pairs that share a physical link have one number.
    `memory` is what a plan may use of each device, after its `reserve`.
    """

    _processes: str | None = None

    def __init__(
        self,
        devices: Sequence[Mapping[str, Any]],
        link: Mapping[str, Any] | None = None,
        *,
        network: Mapping[str, Any] | None = None,
        links: Sequence[Mapping[str, Any]] = (),
        name: str = "",
    ) -> None:
        given = {"devices": devices, "link": link, "network": network, "links": links}
        # laplacer's own clusters hold derived or made-up figures, which nobody typed.
        self._read(given, name, warn_as="Cluster" if is_called_by_user() else None)

    def _read(self, given: Any, name: str, warn_as: str | None) -> None:
        """`name` is used if `given` has none. `warn_as` starts each warning of a likely mistake."""
        self._description = validate(Description, given)
        if name and not self._description.name:
            self._description = self._description.model_copy(update={"name": printable(name)})
        entries = self._description.devices
        if (count := sum(entry.count for entry in entries)) > MAX_DEVICES:
            raise LaplacerError(f"{count} devices are past the limit of {MAX_DEVICES}. Plan a part of them.")
        self.name = self._description.name or f"{count} device{'s' * (count > 1)}"
        devices = list[Device]()
        for entry in entries:
            figures = entry.model_dump(exclude={"count", "memory", "reserve", "datasheet"})
            devices += [Device(memory=entry.memory - entry.reserve, **figures)] * entry.count
        self.devices = tuple(devices)
        self.reserve: Floats = floats([entry.reserve for entry in entries for _ in range(entry.count)])
        self.memory: Floats = floats([device.memory for device in self.devices])
        self.host_of: Ints = number_by_first(np.array([device.host.casefold() for device in self.devices]))
        self.latency, self.bandwidth, self.link_of, unused_routes = wire(self._description, self.host_of)
        for array in (self.memory, self.reserve, self.host_of, self.latency, self.bandwidth, self.link_of):
            array.flags.writeable = False
        if warn_as:
            warn(warn_as, likely_mistakes(given, self._description, unused_routes))

    @classmethod
    def from_dict(cls, data: Any, name: str = "") -> "Cluster":
        """The inverse of `to_dict`. `name` is used if the data has none."""
        return cls._from_source(data, name, f"cluster {name}".strip())

    @classmethod
    def _from_source(cls, data: Any, name: str, source: str) -> "Cluster":
        cluster = cls.__new__(cls)
        cluster._read(data, name, warn_as=source)
        return cluster

    def to_dict(self) -> dict[str, Any]:
        content = self._description.model_dump(by_alias=True, exclude_defaults=True)
        for entry in content["devices"]:
            if read_gpu_name(entry.get("kind", "")):  # left out, a zero would be read back as the kind's own
                entry.setdefault("launch_overhead", 0.0)
        return content

    def save(self, path: PathLike) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.to_dict()}
        write_atomic(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None))

    def with_memory(self, memory: float | str) -> "Cluster":
        """The same cluster with this much memory on every device, all of it usable."""
        content = self.to_dict()
        content["devices"] = [entry | {"memory": memory, "reserve": 0} for entry in content["devices"]]
        cluster = Cluster(**content)
        cluster._processes = self._processes
        if is_called_by_user():
            warn("with_memory", unitless_figures("", {"memory": memory}))
        return cluster

    def with_processes(self, processes: str) -> "Cluster":
        """The same cluster, driven by "one" process, or by one "per_device" as under `torchrun`.

        That is a way to run a plan, so the plan stores it, and a cluster file does not.
        """
        if (name := str(processes).casefold()) not in PROCESSES:
            raise LaplacerError(f"processes = {processes!r} is not known. {suggest(name, PROCESSES)}")
        if name == "one" and self.host_of.any():
            raise LaplacerError(f"one process cannot drive the several hosts of {self.name}. Use per_device.")
        cluster = copy.copy(self)
        cluster._processes = name
        return cluster

    @property
    def processes(self) -> str:
        """How ops are issued. Unless `with_processes` says otherwise, one process drives a single host."""
        return self._processes or ("per_device" if self.host_of.any() else "one")

    @property
    def num_devices(self) -> int:
        return len(self.devices)

    @property
    def num_links(self) -> int:
        """Physical links, counting link 0: the unused one from a device to itself."""
        return int(self.link_of.max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        wiring = b"".join(array.tobytes() for array in (self.latency, self.bandwidth, self.link_of))
        return hashlib.sha256(repr(self.devices).encode() + wiring).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Cluster({self.name!r}, {self.num_devices} devices)"
