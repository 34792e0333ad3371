"""What every table and plot needs: rows in groups, the problems' names, and estimates as text."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from laplacer.experiments import statistics as stats
from laplacer.experiments.results import Row

Key = TypeVar("Key")
NOTHING = "-"
INTERVALS = "In brackets, 95% bootstrap intervals over seeds."


def group_by(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def case_names(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    one_cluster = len({row.cluster for row in rows}) == 1
    return {row.case: row.graph if one_cluster else f"{row.graph} on {row.cluster}" for row in rows}


def shown(estimate: stats.Estimate | None, scale: float, unit: str = "") -> str:
    if estimate is None:
        return NOTHING
    value = estimate.value * scale
    digits = 2 if unit else max(0, 3 - math.floor(math.log10(value))) if value > 0 else 0
    text = f"{value:z.{digits}f}{unit}"
    low, high = (f"{end * scale:z.{digits}f}" for end in estimate.interval or (0, 0))
    return text if low == high else f"{text} [{low}, {high}]"


def percent(saved: stats.Estimate | None) -> str:
    """A share that is saved. A loss of more than the whole reads better as a factor."""
    if saved is None or saved.value >= -1:
        return shown(saved, 100, "%")
    ends = saved.interval and (1 - saved.interval[1], 1 - saved.interval[0])
    return shown(stats.Estimate(1 - saved.value, ends), 1, "x the time")
