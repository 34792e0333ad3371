"""Devices and the links between them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import yaml

from laplacer.errors import LaplacerError, printable
from laplacer.problem.arrays import Floats, Ints, floats, number_by_first
from laplacer.problem.cluster_description import Description, wire
from laplacer.problem.files import PathLike, validate, write_atomic
from laplacer.problem.hardware import MAX_DEVICES

FORMAT, VERSION = "laplacer-cluster", 1


@dataclass(frozen=True)
class Device:
    """One device. `speed` divides every op time; the three rates make its roofline."""

    kind: str
    memory: float
    speed: float
    host: str
    flops: float | None
    half_flops: float | None
    memory_bandwidth: float | None
    launch_overhead: float


class Cluster:
    """Devices and links, given with the keys of a cluster file.

        Cluster(devices=[{"count": 4, "memory": "16 GiB"}], link={"bandwidth": "12 GB/s"})

    `link` joins every ordered pair, `network` replaces it between hosts, and each entry of
    `links` replaces both for the pairs that it names. The result is three square arrays:
    `latency`, `bandwidth`, and `link_of`, in which pairs that share a physical link have one number.
    """

    def __init__(
        self,
        devices: Sequence[Mapping[str, Any]],
        link: Mapping[str, Any] | None = None,
        *,
        network: Mapping[str, Any] | None = None,
        links: Sequence[Mapping[str, Any]] = (),
        name: str = "",
    ) -> None:
        given = {
            "name": printable(name),
            "devices": devices,
            "link": link,
            "network": network,
            "links": links,
        }
        self._description = validate(Description, given)
        entries = self._description.devices
        if (count := sum(entry.count for entry in entries)) > MAX_DEVICES:
            raise LaplacerError(f"{count} devices are past the limit of {MAX_DEVICES}. Plan a part of them.")
        self.name = name or f"{count} device{'s' * (count > 1)}"
        self.devices = tuple(
            Device(**entry.model_dump(exclude={"count"})) for entry in entries for _ in range(entry.count)
        )
        self.memory: Floats = floats([device.memory for device in self.devices])
        self.host_of: Ints = number_by_first(np.array([device.host.casefold() for device in self.devices]))
        self.latency, self.bandwidth, self.link_of = wire(self._description, self.host_of)
        for array in (self.memory, self.host_of, self.latency, self.bandwidth, self.link_of):
            array.flags.writeable = False

    @classmethod
    def from_dict(cls, data: Any, name: str = "") -> "Cluster":
        """The inverse of `to_dict`. `name` is used if the data has none."""
        content = validate(Description, data).model_dump(exclude_none=True)
        content["name"] = content["name"] or name
        return cls(**content)

    def to_dict(self) -> dict[str, Any]:
        return self._description.model_dump(by_alias=True, exclude_defaults=True)

    def save(self, path: PathLike) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.to_dict()}
        write_atomic(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None))

    def with_memory(self, memory: float | str) -> "Cluster":
        """The same cluster with this much memory on every device."""
        content = self.to_dict()
        content["devices"] = [entry | {"memory": memory} for entry in content["devices"]]
        return Cluster(**content)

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
