"""Warnings for a cluster that is valid, but can hardly be what its author meant."""

import difflib
import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from laplacer.problem.cluster_description import Description
from laplacer.problem.units import has_unit

_MOST_WARNINGS = 10  # of one cluster


class _Plausible(NamedTuple):
    least: float
    most: float
    unit: str  # of a plain number
    likely_unit: str


_PLAUSIBLE = {
    "memory": _Plausible(1e6, math.inf, "bytes", "GiB"),
    "reserve": _Plausible(1e6, math.inf, "bytes", "GiB"),
    "bandwidth": _Plausible(1e6, math.inf, "bytes per second", "GB/s"),
    "network": _Plausible(1e6, math.inf, "bytes per second", "Gbit/s"),
    "memory_bandwidth": _Plausible(1e7, math.inf, "bytes per second", "GB/s"),
    "flops": _Plausible(1e7, math.inf, "FLOPs per second", "TFLOPS"),
    "half_flops": _Plausible(1e7, math.inf, "FLOPs per second", "TFLOPS"),
    "latency": _Plausible(0, 0.3, "seconds", "us"),
    "launch_overhead": _Plausible(0, 1e-3, "seconds", "us"),
    "host_overhead": _Plausible(0, 1e-3, "seconds", "us"),
}


def likely_mistakes(
    given: Mapping[str, Any], description: Description, unused_routes: list[int]
) -> Iterator[str]:
    """A message for each likely mistake.

    `given` is the raw content that `description` was made from. Only there can a missing unit be seen.
    """
    for place, entry in _entries(given):
        yield from unitless_figures(f"{place}.", entry)
        if isinstance(name := entry.get("shared"), str) and _is_mistyped_truth_value(name):
            yield (
                f"{place}.shared = {name!r} is read as the name of one link that all its pairs queue on. "
                "Write true or false, or choose another name."
            )
    if description.network and len({entry.host.casefold() for entry in description.devices}) == 1:
        yield (
            "network has no effect, since all devices are on one host. "
            "Give each entry of devices its `host`, or drop network."
        )
    for index in unused_routes:
        yield (
            f"links[{index}] has no effect: it names no pair of different devices, or later entries replace "
            "it. Correct `from` and `to`, or add `both_ways: false` to an entry for one direction."
        )


def unitless_figures(place: str, entry: Mapping[str, Any]) -> Iterator[str]:
    for key, (least, most, unit, likely_unit) in _PLAUSIBLE.items():
        value = entry.get(key)
        if (
            value is not None
            and not has_unit(value)
            and float(value)
            and not least <= (number := float(value)) <= most
        ):
            yield (
                f"{place}{key} = {number:g} has no unit, so it is read as {number:g} {unit}. "
                f"Write the unit, as in `{number:g} {likely_unit}`."
            )


def warn(source: str, messages: Iterable[str]) -> None:
    """Warn at the user's own line. Python shows a warning once for each line, so none of theirs is lost."""
    level, frame = 1, sys._getframe()
    while frame.f_back and _is_ours(frame):
        level, frame = level + 1, frame.f_back
    for message in islice(messages, _MOST_WARNINGS):
        warnings.warn(f"{source}: {message}", stacklevel=level)


def is_called_by_user() -> bool:
    """Whether the function that asks was called from outside laplacer."""
    return not _is_ours(sys._getframe(2))


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("laplacer.")


def _entries(given: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield key, value
        elif key in ("devices", "links") and isinstance(value, Sequence):
            yield from ((f"{key}[{index}]", entry) for index, entry in enumerate(value))


def _is_mistyped_truth_value(name: str) -> bool:
    word = name.strip().casefold()
    if word in ("true", "false"):
        return False
    is_near = len(word) < 8 and difflib.get_close_matches(word, ("true", "false"), cutoff=0.75)
    return bool(is_near) or word in ("none", "0")
