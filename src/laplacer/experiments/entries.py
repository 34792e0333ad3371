"""What every table and plot needs: rows in groups, the problems' names, and estimates as text."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from laplacer.experiments import statistics as stats
from laplacer.experiments.results import Row

Item = TypeVar("Item")
Key = TypeVar("Key")
NOTHING = "-"
INTERVALS = "In brackets, 95% bootstrap intervals over the seeds of that one problem."


class Section(NamedTuple):
    """One entry of an experiment's budgets. Its runs are compared with each other, and with no others."""

    title: str
    budget: str
    has_episodes: bool

    @classmethod
    def of(cls, row: Row) -> "Section":
        return cls(row.budget_title, row.budget or "the given budget", bool(row.budget_episodes))

    @property
    def in_evaluations(self) -> bool:
        """Whether the budget counts work and not seconds, by the words of `BudgetEntry.label`."""
        return self.has_episodes or self.budget.removesuffix(" with reordering").endswith(" evaluations")

    def heading(self, subject: str) -> str:
        if self.title:
            return f"{self.title}, at {self.budget}: {subject[0].lower()}{subject[1:]}"
        return f"{subject} at {self.budget}"

    def name(self, kind: str) -> str:
        """The name for a table's file and label. Unlike a heading, it does not change with the results."""
        return " / ".join(filter(None, (kind, self.title, self.budget)))


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Unlike `itertools.groupby`, this needs no sorting, and groups come in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def case_names(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    one_cluster = len({row.cluster for row in rows}) == 1
    return {row.case: row.graph if one_cluster else f"{row.graph} on {row.cluster}" for row in rows}


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def sentences(*parts: object) -> str:
    """Join the parts with spaces, leaving out those that are empty or false."""
    return " ".join(str(part) for part in parts if part)


def convergence_mark(runs: Sequence[Row]) -> str:
    late = stats.unconverged(runs)
    return f" †{late}/{sum(not row.error for row in runs)}" if late else ""


def convergence_note(runs: Iterable[Row]) -> str:
    note = "† counts the runs that had not converged when they ended; a larger budget may improve them."
    return note if stats.unconverged(runs) else ""


def shown(estimate: stats.Estimate | None, scale: float, unit: str = "") -> str:
    if estimate is None:
        return NOTHING
    value = estimate.value * scale
    digits = 2 if unit else max(0, 3 - math.floor(math.log10(value))) if value > 0 else 0
    text = f"{value:z.{digits}f}{unit}"
    low, high = (f"{end * scale:z.{digits}f}" for end in estimate.interval or (0, 0))
    return text if low == high else f"{text} [{low}, {high}]"


def percent(saved: stats.Estimate | None) -> str:
    """A saving as a percentage. A loss of more than 100% reads better as a factor, and is shown as one."""
    if saved is None or saved.value >= -1:
        return shown(saved, 100, "%")
    ends = saved.interval and (1 - saved.interval[1], 1 - saved.interval[0])
    return shown(stats.Estimate(1 - saved.value, ends), 1, "x the time")
