"""Devices and the links between them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import yaml
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.arrays import Floats, Ints, floats, number_by_first
from laplacer.problem.files import PathLike, Record, validate, write_atomic
from laplacer.problem.hardware import GENERIC_RATES, KINDS
from laplacer.problem.units import Bytes, BytesPerSecond, FlopsPerSecond, Positive, Seconds

FORMAT, VERSION = "laplacer-cluster", 1
MAX_DEVICES = 1024
GENERIC = "generic"


def fold_kind(kind: str) -> str:
    """What two spellings of one device kind have in common: `RTX 4090` and `rtx4090`."""
    return re.sub(r"[\s_-]", "", kind).casefold()


_KNOWN_KINDS = {fold_kind(kind): kind for kind in KINDS}


class _DeviceEntry(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    count: Annotated[int, Field(ge=1, le=MAX_DEVICES)] = 1
    kind: str = GENERIC
    memory: Bytes
    speed: Positive = 1.0
    host: str = "host0"
    flops: FlopsPerSecond | None = None
    half_flops: FlopsPerSecond | None = None
    memory_bandwidth: BytesPerSecond | None = None
    launch_overhead: Seconds = 0.0

    @model_validator(mode="before")
    @classmethod
    def _fill_from_datasheet(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        kind = str(data.get("kind", GENERIC))
        if known := _KNOWN_KINDS.get(fold_kind(kind)):
            return {**KINDS[known], **data, "kind": known}
        if kind == GENERIC:
            return data if "flops" in data else {**GENERIC_RATES, **data}
        if "memory" not in data and data.keys() <= cls.model_fields.keys():
            raise ValueError(f"kind {kind!r} is not known, so it needs a `memory`. {suggest(kind, KINDS)}")
        return data


_Indices = Annotated[list[int], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class _Link(Record):
    bandwidth: BytesPerSecond
    latency: Seconds = 0.0
    shared: bool | str = False


class _Network(_Link):
    shared: bool | str = True


class _Route(_Link):
    senders: _Indices = Field(alias="from")
    receivers: _Indices = Field(alias="to")
    both_ways: bool = True


class _Description(Record):
    name: str = ""
    devices: Annotated[list[_DeviceEntry], Field(min_length=1, max_length=MAX_DEVICES)]
    link: _Link | None = None
    network: _Network | None = None
    links: list[_Route] = Field(default_factory=list)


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
        given = {"name": name, "devices": devices, "link": link, "network": network, "links": links}
        self._description = validate(_Description, given)
        entries = self._description.devices
        if (count := sum(entry.count for entry in entries)) > MAX_DEVICES:
            raise LaplacerError(f"{count} devices are past the limit of {MAX_DEVICES}. Plan a part of them.")
        self.name = name or f"{count} device{'s' * (count > 1)}"
        self.devices = tuple(
            Device(**entry.model_dump(exclude={"count"})) for entry in entries for _ in range(entry.count)
        )
        self.memory: Floats = floats([device.memory for device in self.devices])
        self.host_of: Ints = number_by_first(np.array([device.host for device in self.devices]))
        self.latency, self.bandwidth, self.link_of = _wire(self._description, self.host_of)
        for array in (self.memory, self.host_of, self.latency, self.bandwidth, self.link_of):
            array.flags.writeable = False

    @classmethod
    def from_dict(cls, data: Any, name: str = "") -> "Cluster":
        """The inverse of `to_dict`. `name` is used if the data has none."""
        content = validate(_Description, data).model_dump(exclude_none=True)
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


def _wire(description: _Description, host_of: Ints) -> tuple[Floats, Floats, Ints]:
    """Latency, bandwidth and physical link of each ordered pair. Later entries win."""
    count = len(host_of)
    latency, bandwidth = np.zeros((count, count)), np.zeros((count, count))
    own_link = np.arange(count * count).reshape(count, count)
    link_of, shared_links = own_link.copy(), dict[object, int]()

    def connect(senders: Any, receivers: Any, link: _Link) -> None:
        pairs = np.ix_(senders, receivers)
        latency[pairs], bandwidth[pairs], link_of[pairs] = link.latency, link.bandwidth, own_link[pairs]
        if link.shared:
            key = link.shared if isinstance(link.shared, str) else object()
            link_of[pairs] = count * count + shared_links.setdefault(key, len(shared_links))

    for host in range(host_of.max() + 1):
        inside, outside = np.flatnonzero(host_of == host), np.flatnonzero(host_of != host)
        if description.link:
            connect(inside, np.arange(count), description.link)
        if description.network:
            connect(inside, outside, description.network)
    for index, route in enumerate(description.links):
        if unknown := [d for d in route.senders + route.receivers if not 0 <= d < count]:
            raise LaplacerError(f"links[{index}] names device {unknown[0]}. Use 0 to {count - 1}.")
        connect(route.senders, route.receivers, route)
        if route.both_ways:
            connect(route.receivers, route.senders, route)
    for array, own_value in ((latency, 0), (bandwidth, np.inf), (link_of, -1)):
        np.fill_diagonal(array, own_value)
    if not bandwidth.all():
        sender, receiver = np.argwhere(bandwidth == 0)[0]
        raise LaplacerError(
            f"no link leads from device {sender} to device {receiver}. "
            "Add one for all pairs, such as `link: {bandwidth: 12 GB/s, latency: 10 us}`."
        )
    return latency, bandwidth, number_by_first(link_of.ravel()).reshape(count, count)
