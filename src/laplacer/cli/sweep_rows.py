"""The rows of a sweep's results.csv, with labels that tell its swept values apart."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from laplacer.cli.schema import GraphKeys
from laplacer.errors import LaplacerError
from laplacer.experiments import Row
from laplacer.experiments.spec import BudgetEntry
from laplacer.placers import Budget
from laplacer.problem.files import Record, validate

# Whose label a swept key joins; the placer's for all others. Step times of two cost models cannot be
# compared, so each makes a problem of its own.
_LABEL_OF = {
    **dict.fromkeys((entry.name for entry in fields(GraphKeys)), "graph"),
    **dict.fromkeys(("cluster", "gpu", "network", "cost_model"), "cluster"),
    "budget": "budget",
}
_IN_THE_ROW = (
    "graph",
    "cluster",
    "placer",
    "placer._target_",
    "seed",
    "budget.seconds",
    "budget.evaluations",
)


class JobRow(Record):
    """What a job leaves for its sweep, which alone knows what varies."""

    number: int
    overrides: list[str]
    choices: dict[str, str | None]
    keys: dict[str, Any]
    outcome: dict[str, Any]

    @property
    def given(self) -> dict[str, str]:
        parts = (override.partition("=") for override in self.overrides)
        return {name.lstrip("+"): value for name, _, value in parts}

    def name_of(self, group: str) -> str:
        """The group's file, or else the class."""
        node, choice = self.keys[group], self.choices[group]
        if choice and f"{group}._target_" not in self.given:
            return choice
        return str(node.get("_target_") if isinstance(node, Mapping) else node)


def labelled_rows(jobs: Sequence[JobRow]) -> list[Row]:
    jobs = sorted(jobs, key=lambda job: job.number)
    given = [job.given for job in jobs]
    names = dict.fromkeys(name for one in given for name in one if name not in _IN_THE_ROW)
    swept = [name for name in names if len({one.get(name) for one in given}) > 1]
    rows: dict[tuple[object, ...], Row] = {}
    for job in jobs:
        row = _row(job, {name: job.given[name] for name in swept if name in job.given})
        rows.setdefault(row.identity, row)  # a value may be listed twice
    return list(rows.values())


def _row(job: JobRow, swept: Mapping[str, str]) -> Row:
    keys = job.keys
    labels = {
        "graph": keys["graph"],
        "cluster": keys["cluster"] or "its own cluster",
        "placer": job.name_of("placer"),
        "budget": _budget_label(keys["budget"]),
    }
    for name, value in swept.items():
        short = name.removeprefix("placer.").removeprefix("budget.")
        labels[_LABEL_OF.get(name.partition(".")[0], "placer")] += f" {short}={value}"
    facts = {
        "seed": keys["seed"],
        "threads": keys["budget"]["threads"],
        "cost_model": job.name_of("cost_model"),
        "settings": keys["placer"] if isinstance(keys["placer"], Mapping) else {},
    }
    return validate(Row, job.outcome | labels | facts)


def _budget_label(keys: Mapping[str, Any]) -> str:
    try:
        budget = Budget(keys["seconds"], keys["evaluations"])
    except LaplacerError:  # which the job's row tells of
        return " or ".join(str(keys[name]) for name in ("seconds", "evaluations") if keys[name] is not None)
    return BudgetEntry(seconds=budget.seconds, evaluations=budget.evaluations).label
