"""The keys of a cluster file, and the checks of their values."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from laplacer.problem.files import Column, Record
from laplacer.problem.hardware import GENERIC, GENERIC_RATES, KINDS, MAX_DEVICES, fold_kind, usual_reserve
from laplacer.problem.kinds import read_gpu_name, suggest_kind
from laplacer.problem.units import (
    Bytes,
    BytesOrZero,
    BytesPerSecond,
    FlopsPerSecond,
    Positive,
    Seconds,
    format_bytes,
)

_LONGEST_NAME = 1000  # characters; each device of an entry holds a copy
_KEY_IN_TEXT = re.compile(
    r"[\s,;](count|kind|memory|reserve|speed|host|flops|half_flops|memory_bandwidth|launch_overhead"
    r"|host_overhead|datasheet|bandwidth|latency|shared|cards|from|to|both_ways)\s*[:=]"
)
_TRUTH_OF = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off"), False),
}


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _refuse_swallowed_key(name: str) -> str:
    """Refuse a name with a key inside. Outside braces, YAML takes all of `a, count:4` for one value."""
    if found := _KEY_IN_TEXT.search(name):
        raise ValueError(
            f"`{found[1]}` is read as part of this name. Put it on a line of its own, "
            "with a space after the colon"
        )
    return name


def _read_shared(value: Any) -> bool | str:
    """`shared` is true, false or a link's name. In quotes, "false" is still false, but "1" is a name."""
    if isinstance(value, str):
        return _TRUTH_OF.get(value.strip().casefold(), _refuse_swallowed_key(value))
    if np.isscalar(value) and value in (0, 1):
        return bool(value)
    raise ValueError("expected true, false or a link's name, such as bus")


_Whole = Annotated[int, BeforeValidator(_refuse_truth_value)]
_Name = Annotated[str, Field(max_length=_LONGEST_NAME), AfterValidator(_refuse_swallowed_key)]
_Indices = Annotated[Column[_Whole], BeforeValidator(lambda value: [value] if np.isscalar(value) else value)]
_Shared = Annotated[bool | str, BeforeValidator(_read_shared)]


class _Entry(Record):
    @model_validator(mode="before")
    @classmethod
    def _explain_split_keys(cls, data: Any) -> Any:
        """Inside braces, YAML makes a key of `count:4`, and of what follows the comma in `1,5`."""
        if not isinstance(data, Mapping):
            return data
        for key in (key for key, value in data.items() if value is None):
            if found := re.fullmatch(r"([a-z_]{1,30})\s*[:= ]\s*(\S.{0,40})", str(key)):
                raise ValueError(f"unknown key {key!r}. Write `{found[1]}: {found[2]}`, with the space.")
            if str(key)[:1].isdigit():
                raise ValueError(
                    f"a comma cuts {reprlib.repr(key)} off the value before it. Write decimals with a point, "
                    "thousands without a separator, and a list in brackets."
                )
        return data


class _DeviceEntry(_Entry):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    count: Annotated[_Whole, Field(ge=1, le=MAX_DEVICES)] = 1
    kind: _Name = GENERIC
    memory: Bytes
    reserve: BytesOrZero = 0.0  # taken off `memory`
    speed: Annotated[Positive, BeforeValidator(_refuse_truth_value)] = 1.0
    host: _Name = "host0"
    flops: FlopsPerSecond | None = None
    half_flops: FlopsPerSecond | None = None
    memory_bandwidth: BytesPerSecond | None = None
    launch_overhead: Seconds = 0.0
    host_overhead: Seconds | None = None
    datasheet: bool = True  # whether a known kind fills in what is not stated

    @model_validator(mode="before")
    @classmethod
    def _fill_from_datasheet(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or not data.keys() <= cls.model_fields.keys():
            return data  # to be refused
        data = {key: value for key, value in data.items() if value is not None}
        kind = str(data.get("kind", GENERIC))
        if fold_kind(kind) == GENERIC:
            return {**({} if "flops" in data else GENERIC_RATES), **data, "kind": GENERIC}
        if _TRUTH_OF.get(str(data.get("datasheet")).casefold(), data.get("datasheet")) in (False, "0"):
            return data
        if (gpu := read_gpu_name(kind)) is None:
            if "memory" not in data and not _KEY_IN_TEXT.search(kind[:_LONGEST_NAME]):
                raise ValueError(
                    f"kind {kind[:80]!r} is not known, so it needs a `memory`, and `flops` and "
                    f"`memory_bandwidth` unless op times are measured. {suggest_kind(kind)}"
                )
            return data
        listed = KINDS[gpu.kind].device_keys() | gpu.figures
        if "memory" not in data:
            return listed | {"reserve": usual_reserve(listed["memory"])} | data | {"kind": gpu.kind}
        if fold_kind(kind) == fold_kind(gpu.kind):
            return listed | data | {"kind": gpu.kind}
        # A longer name with its own memory is kept, since times may have been measured under it.
        has_own_rates = data.keys() >= {"flops", "memory_bandwidth"}
        return data if has_own_rates else listed | data

    @model_validator(mode="after")
    def _leave_some_memory(self) -> "_DeviceEntry":
        if self.reserve >= self.memory:
            reserve, memory = format_bytes(self.reserve), format_bytes(self.memory)
            raise ValueError(f"a reserve of {reserve} leaves nothing of the memory of {memory}. Lower it.")
        return self


class Link(_Entry):
    bandwidth: BytesPerSecond
    latency: Seconds = 0.0
    shared: _Shared = False


class _Network(Link):
    shared: _Shared = True
    cards: Annotated[_Whole, Field(ge=1, le=MAX_DEVICES)] = 1  # they split a host's rate and its devices

    @model_validator(mode="after")
    def _refuse_unshared_cards(self) -> "_Network":
        if self.cards > 1 and self.shared is not True:
            raise ValueError(f"cards = {self.cards} divides each host's own link. Drop `shared`.")
        return self


class _Route(Link):
    senders: _Indices = Field(alias="from")
    receivers: _Indices = Field(alias="to")
    both_ways: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_both_spellings(cls, data: Any) -> Any:
        for key, synonym in (("from", "senders"), ("to", "receivers")):
            if isinstance(data, Mapping) and key in data and synonym in data:
                raise ValueError(f"`{key}` and `{synonym}` mean the same. Drop `{synonym}`.")
        return data


class Description(_Entry):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = ""
    devices: Annotated[list[_DeviceEntry], Field(min_length=1, max_length=MAX_DEVICES)]
    link: Link | None = None
    network: _Network | None = None
    links: Column[_Route] = Field(default_factory=list)
