"""Quantities as people type them and read them. Inside, all is seconds and bytes."""

import re
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

# Products and ratios of a few such numbers stay finite, so no kernel meets an infinity or a NaN.
SMALLEST, LARGEST = 1e-30, 1e30
_LONGEST_TEXT = 100

_QUANTITY = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d,.]*)")
_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES = _DECIMAL | {"ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30, "ti": 2.0**40, "pi": 2.0**50}


def _scaled(prefixes: dict[str, float], **suffixes: float) -> dict[str, float]:
    return {p + s: scale * size for p, scale in prefixes.items() for s, size in suffixes.items()}


_BYTES = _scaled(_PREFIXES, b=1, byte=1, bytes=1)
_RATES = {f"{unit}/s": size for unit, size in (_BYTES | _scaled(_PREFIXES, bit=1 / 8, bits=1 / 8)).items()}
_FLOPS = _scaled(_DECIMAL, flops=1, **{"flop/s": 1})
_SECONDS = _scaled({"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9}, s=1, sec=1) | {"min": 60, "h": 3600}


def _spell_out_bits(unit: str) -> str:
    """Only a rate's letter case tells bits from bytes: Gb/s and Gbps against GB/s and GBps."""
    if re.fullmatch(r"[mgt]b/s|[KMGT]BPS", unit):
        prefix = unit[0].upper()
        raise ValueError(f"{unit} could be bits or bytes. Write {prefix}bit/s or {prefix}B/s")
    return re.sub(r"Bps$", "B/s", re.sub(r"b(/s|ps)$", "bit/s", unit))


def _parse(units: dict[str, float], example: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a quantity such as {example}")
    if not isinstance(value, str):
        return value
    if len(value) <= _LONGEST_TEXT and (match := _QUANTITY.fullmatch(value)):
        unit = "".join(match[2].split())
        unit = (_spell_out_bits(unit) if units is _RATES else unit).casefold()
        if not unit or unit in units:
            return float(match[1]) * units.get(unit, 1.0)
    raise ValueError(f"expected a quantity such as {example}, with a point for decimals")


def _within_limits(value: float) -> float:
    if value and not SMALLEST <= value <= LARGEST:
        raise ValueError(f"past the limits. Give a number between {SMALLEST:g} and {LARGEST:g}")
    return value


Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Quantity = Annotated[Amount, AfterValidator(_within_limits)]  # an amount that others are computed from
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_within_limits)]
Bytes = Annotated[Positive, BeforeValidator(partial(_parse, _BYTES, "16 GiB or 16GB"))]
BytesPerSecond = Annotated[Positive, BeforeValidator(partial(_parse, _RATES, "12 GB/s or 100 Gbit/s"))]
FlopsPerSecond = Annotated[Positive, BeforeValidator(partial(_parse, _FLOPS, "15.7 TFLOPS"))]
Seconds = Annotated[Quantity, BeforeValidator(partial(_parse, _SECONDS, "10 us, 20 s or 1e-5"))]


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= _BYTES[unit.lower()]:
            return f"{count / _BYTES[unit.lower()]:.2f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.3f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"
