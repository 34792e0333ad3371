"""Quantities as people type them and read them. Inside, all is seconds and bytes."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

# Products and ratios of a few such numbers stay finite, so no kernel meets an infinity or a NaN.
SMALLEST, LARGEST = 1e-30, 1e30
_LONGEST_TEXT = 100

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d,.]*)")
_PER_SECOND = re.compile(r"(.+?)(?:(?:/|per)(?:s|sec|second)|ps)", re.IGNORECASE)


def _powers(base: float, *spellings: str) -> dict[str, float]:
    """The scale of each prefix. `spellings[0]` lists those for `base`, the next those for `base`², ..."""
    return {prefix: base**power for power, names in enumerate(spellings, 1) for prefix in names.split()}


def _scaled(prefixes: dict[str, float], names: str, size: float = 1.0) -> dict[str, float]:
    return {prefix + name: scale * size for prefix, scale in prefixes.items() for name in names.split()}


_DECIMAL = {"": 1.0} | _powers(1e3, "k kilo", "m mega", "g giga", "t tera", "p peta")
_PREFIXES = _DECIMAL | _powers(1024.0, "ki kibi", "mi mebi", "gi gibi", "ti tebi", "pi pebi")
_FRACTIONS = {"": 1.0} | {
    prefix: 1 / scale for prefix, scale in _powers(1e3, "m milli", "u μ micro", "n nano").items()
}
_BYTES = _scaled(_PREFIXES, "b byte bytes")
_BITS = _scaled(_PREFIXES, "bit bits", 1 / 8)
_FLOPS = _DECIMAL | _scaled(_DECIMAL, "f flop flops flop/s flops/s flop/sec flops/sec")
_SECONDS = (
    _scaled(_FRACTIONS, "s sec secs second seconds")
    | _scaled({"": 60.0}, "min mins minute minutes")
    | _scaled({"": 3600.0}, "h hr hour hours")
)

# Each of these gives the size of a unit as typed, or None if it is no such unit.
UnitSize = Callable[[str], float | None]


def _bytes(unit: str) -> float | None:
    """Nobody counts memory in bits, so `80G` and `80 Gb` are bytes."""
    return _BYTES.get(unit.casefold()) or _PREFIXES.get(unit.casefold())


def _bytes_per_second(unit: str) -> float | None:
    """A lone `b` is a bit and a lone `B` a byte, unless the letter case seems to be an accident."""
    if unit.casefold() == "gbe":  # Gigabit Ethernet
        return _BITS["gbit"]
    rate = _PER_SECOND.fullmatch(unit)
    amount = rate[1] if rate else ""
    is_bare_prefix = (amount or unit).casefold() in _PREFIXES  # a network's "100G" is bits, a bus's bytes
    if is_bare_prefix or re.fullmatch(r"(?:[mgtp]|[kmgtp]i)b(?:/|per).*|[KMGTP]I?BPS", unit):
        prefix = unit[0].upper() + "i" * (unit[1:2] in ("i", "I"))
        raise ValueError(f"{unit} could be bits or bytes. Write {prefix}bit/s or {prefix}B/s")
    spelled_out = (f"{amount}it" if amount.endswith("b") else amount).casefold()
    return _BITS.get(spelled_out) or _BYTES.get(spelled_out)


def _flops_per_second(unit: str) -> float | None:
    return _FLOPS.get(unit.casefold())


def _seconds(unit: str) -> float | None:
    return _SECONDS.get(unit.casefold())


def _parse(size_of: UnitSize, example: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a quantity such as {example}")
    if not isinstance(value, str):
        return value
    if len(value) <= _LONGEST_TEXT and (match := _QUANTITY.fullmatch(value)):
        unit = "".join(match[2].split())
        if size := size_of(unit) if unit else 1.0:
            return float(match[1]) * size
    raise ValueError(f"expected a quantity such as {example}, with a point for decimals")


def has_unit(value: object) -> bool:
    """Whether a valid quantity was typed with its unit."""
    return isinstance(value, str) and bool((match := _QUANTITY.fullmatch(value)) and match[2])


def _within_limits(value: float) -> float:
    if value and not SMALLEST <= value <= LARGEST:
        raise ValueError(f"past the limits. Give a number between {SMALLEST:g} and {LARGEST:g}")
    return value


Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Quantity = Annotated[Amount, AfterValidator(_within_limits)]  # an input to calculations, so within the limits
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_within_limits)]
Bytes = Annotated[Positive, BeforeValidator(partial(_parse, _bytes, "16 GiB or 16GB"))]
BytesOrZero = Annotated[Quantity, BeforeValidator(partial(_parse, _bytes, "2 GiB or 0"))]
BytesPerSecond = Annotated[
    Positive, BeforeValidator(partial(_parse, _bytes_per_second, "12 GB/s or 100 Gbit/s"))
]
FlopsPerSecond = Annotated[Positive, BeforeValidator(partial(_parse, _flops_per_second, "15.7 TFLOPS"))]
Seconds = Annotated[Quantity, BeforeValidator(partial(_parse, _seconds, "10 us, 20 s or 1e-5"))]


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= _BYTES[unit.lower()]:
            return f"{count / _BYTES[unit.lower()]:.2f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.3f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def format_ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3,8"."""
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
