"""An entry of a leaderboard: one placer or folder of plans on one split, with the result of each run."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from laplacer.datasets.problems import split_named
from laplacer.problem.files import Record, check_version, located, read_json, to_json, validate, write_atomic
from laplacer.problem.units import Amount

FORMAT, VERSION = "laplacer-entry", 1
ENTRIES, ENTRY_FILE = "entries", "entry.json"


class Result(Record):
    """One run. A file that is for no problem of the split has an empty `problem`, and counts for nothing."""

    problem: str = ""
    seed: int | None = None
    status: Literal["solved", "no fit", "failed", "invalid", "missing", "damaged", "foreign"]
    step_time: Amount | None = Field(default=None, gt=0)
    search_seconds: Amount | None = None
    evaluations: int | None = None
    file: str = ""
    reason: str = ""

    @model_validator(mode="after")
    def _has_a_time_only_if_solved(self) -> Self:
        if (self.status == "solved") != (self.step_time is not None):
            raise ValueError("a run has a step_time if it is solved, and only then. Score the entry again")
        return self


class Entry(Record):
    name: str
    dataset_version: int
    split: Annotated[str, AfterValidator(split_named)]  # one spelling, since each split has one table
    budget: str  # as the table shows it
    seeds: list[int] = Field(min_length=1)  # each problem counts once for each
    source: Literal["placer", "plans"]
    settings: dict[str, Any] = Field(default={})  # the placer's config, or the folder of plans
    code: str = ""  # a digest of the files that the settings name
    machine: str = ""
    versions: str = ""
    commit: str = ""  # of laplacer, if it ran from a checkout
    results: list[Result] = Field(default=[])

    @property
    def folder_name(self) -> str:
        """A name that is safe on any file system, and differs for each name, budget, split and version."""
        identity = to_json([self.name, self.budget, self.split, self.dataset_version])
        readable = re.sub(r"[^a-z0-9_]+", "-", f"{self.name[:40]} {self.split}".lower()).strip("-")
        return f"{readable}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    def continued_by(self, later: Self) -> Self:
        """This entry with the seeds and origins of a later command added, so that no earlier run is lost."""
        origins = {
            key: " and ".join(dict.fromkeys([*getattr(self, key).split(" and "), getattr(later, key)]))
            for key in ("machine", "versions", "commit")
        }
        return self.model_copy(update=origins | {"seeds": sorted({*self.seeds, *later.seeds})})

    def with_result(self, result: Result) -> Self:
        """This entry with a run added, in place of any earlier try at the same problem and seed."""
        others = [one for one in self.results if (one.problem, one.seed) != (result.problem, result.seed)]
        return self.model_copy(update={"results": [*others, result]})

    def save(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.model_dump(exclude_none=True)}
        write_atomic(folder / ENTRY_FILE, to_json(content, indent=1))


def read_entry(path: Path) -> Entry:
    data = read_json(path)
    with located(path):
        return validate(Entry, check_version(data, FORMAT, VERSION))
