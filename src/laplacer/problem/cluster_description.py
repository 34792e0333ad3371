"""What a cluster file says, and the link for each pair of devices that follows from it."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.arrays import Floats, Ints, number_by_first
from laplacer.problem.files import Column, Record
from laplacer.problem.hardware import GENERIC, GENERIC_RATES, KINDS, MAX_DEVICES, fold_kind
from laplacer.problem.units import Bytes, BytesPerSecond, FlopsPerSecond, Positive, Seconds

_MOST_PAIRS = 8 * MAX_DEVICES**2  # that the entries of `links` name, repeats included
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
        data = {key: value for key, value in data.items() if value is not None}
        kind = str(data.get("kind", GENERIC))
        if known := _KNOWN_KINDS.get(fold_kind(kind)):
            return {**KINDS[known], **data, "kind": known}
        if fold_kind(kind) == GENERIC:
            return {**({} if "flops" in data else GENERIC_RATES), **data, "kind": GENERIC}
        if "memory" not in data and data.keys() <= cls.model_fields.keys():
            raise ValueError(f"kind {kind!r} is not known, so it needs a `memory`. {suggest(kind, KINDS)}")
        return data


_Indices = Annotated[Column[int], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]
_Shared = Annotated[bool | str, Field(union_mode="left_to_right")]  # a quoted "false" is no link's name


class _Link(Record):
    bandwidth: BytesPerSecond
    latency: Seconds = 0.0
    shared: _Shared = False


class _Network(_Link):
    shared: _Shared = True


class _Route(_Link):
    senders: _Indices = Field(alias="from")
    receivers: _Indices = Field(alias="to")
    both_ways: bool = True


class Description(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = ""
    devices: Annotated[list[_DeviceEntry], Field(min_length=1, max_length=MAX_DEVICES)]
    link: _Link | None = None
    network: _Network | None = None
    links: Column[_Route] = Field(default_factory=list)


def wire(description: Description, host_of: Ints) -> tuple[Floats, Floats, Ints]:
    """Latency, bandwidth and physical link of each ordered pair. Later entries win."""
    count = len(host_of)
    if (named := sum(len(one.senders) * len(one.receivers) for one in description.links)) > _MOST_PAIRS:
        raise LaplacerError(f"links names {named:,} pairs, past the limit of {_MOST_PAIRS:,}. Drop repeats.")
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
