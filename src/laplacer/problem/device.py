"""One device of a cluster, and what is known of its hardware."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

from laplacer.problem.hardware import KINDS, Datasheet
from laplacer.problem.kinds import read_gpu_name


@dataclass(frozen=True)
class Device:
    """One device. A plan may use all of `memory`. `speed` divides every op time."""

    # A cluster's fingerprint covers the `repr`, so a new field must stay out of it. Otherwise stored plans
    # would no longer match their clusters.
    kind: str
    memory: float
    speed: float
    host: str
    flops: float | None
    half_flops: float | None
    memory_bandwidth: float | None
    launch_overhead: float
    host_overhead: float | None = field(default=None, repr=False)

    @property
    def known_kind(self) -> str | None:
        """`T4` for a device of kind `Tesla T4`. `None` if the kind is not known, or not stated."""
        gpu = read_gpu_name(self.kind)
        return gpu.kind if gpu else None

    @property
    def datasheet(self) -> Datasheet | None:
        """Its kind's figures, at this device's own rates. `None` if it lacks `flops` or `memory_bandwidth`.

            device.datasheet.peak_flops["bfloat16"], device.datasheet.sms

        A device of no known kind has an empty `kind`, `family` and `architecture`. Its other figures are
        those of the known GPU with the nearest rates. `speed` is not applied.
        """
        if self.flops is None or self.memory_bandwidth is None:
            return None
        return _at_own_rates(self.known_kind, self.flops, self.half_flops, self.memory_bandwidth)


@lru_cache(maxsize=256)
def _at_own_rates(kind: str | None, flops: float, half_flops: float | None, bandwidth: float) -> Datasheet:
    half = half_flops or flops
    peaks = dict.fromkeys(("float64", "float32", "tf32"), flops)
    peaks |= dict.fromkeys(("float16", "bfloat16", "float8"), half)
    if kind is None:
        sheet = replace(_nearest(flops, half, bandwidth), kind="", family="", architecture="")
    else:
        sheet = KINDS[kind]
        listed = sheet.peak_flops
        peaks["float64"] = listed["float64"] * (flops / listed["float32"])
        # What runs on the tensor cores follows `half_flops`, and the rest follows `flops`.
        for dtype in ("tf32", "bfloat16", "float8") if half_flops else ():
            is_plain = listed[dtype] == listed["float32"]
            peaks[dtype] = flops if is_plain else listed[dtype] * (half / listed["float16"])
    return replace(sheet, peak_flops=peaks, memory_bandwidth=bandwidth)


def _nearest(*rates: float) -> Datasheet:
    def distance(sheet: Datasheet) -> float:
        listed = sheet.peak_flops["float32"], sheet.peak_flops["float16"], sheet.memory_bandwidth
        return sum(abs(math.log(own / other)) for own, other in zip(rates, listed, strict=True))

    return min(KINDS.values(), key=distance)
