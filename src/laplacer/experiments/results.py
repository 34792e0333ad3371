"""results.csv: one row per run, holding all that the tables and plots are made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from laplacer.errors import LaplacerError
from laplacer.experiments.csv_files import read_records, write_csv
from laplacer.problem.files import (
    PathLike,
    as_path,
    located,
    validate,
)
from laplacer.problem.units import Quantity

RESULTS_FILE = "results.csv"
REQUIRED = ("graph", "cluster", "placer", "seed", "step_time", "search_seconds", "evaluations", "fits")
_OTHER_MODEL = "step_time_"
_Json = BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)


class Row(BaseModel):
    """Seconds and bytes. A run that found no fitting plan has no step time; one that failed has an error."""

    model_config = ConfigDict(frozen=True)

    graph: str
    cluster: str
    placer: str  # the method's label
    seed: int
    step_time: Quantity | None = None
    search_seconds: Quantity = 0.0
    evaluations: int = 0
    fits: bool
    budget: str = ""
    budget_title: str = ""
    other_step_times: dict[str, Quantity] = Field({})  # one column each: step_time_<cost model>
    episodes: int | None = None
    converged: bool | None = None  # None for a method that does not say
    policy_step_time: Quantity | None = None
    lower_bound: Quantity | None = None
    single_device_time: Quantity | None = None
    pretraining_seconds: Quantity | None = None  # no part of `search_seconds`
    error: str = ""
    experiment: str = ""
    cost_model: str = "stream"
    budget_episodes: int | None = None
    threads: int | None = None
    baseline: str = ""
    versus: Annotated[list[str | list[str]], _Json] = Field([])  # a list stands for the better of its methods
    ops: int | None = None
    groups: int | None = None
    devices: int | None = None
    bandwidth: Quantity | None = None
    memory: Quantity | None = None
    memory_share: Quantity | None = None
    fingerprint: str = ""  # of the graph and the cluster
    nearest_training_graph: str = ""
    similarity: Quantity | None = None
    machine: str = ""
    versions: str = ""
    commit: str = ""
    command: str = ""
    settings: Annotated[dict[str, Any], _Json] = Field({})
    # Seconds, evaluations and step time of each improvement.
    curve: Annotated[list[tuple[Quantity, int, Quantity]], _Json] = Field([])

    @model_validator(mode="after")
    def _has_a_time_if_it_fits(self) -> Self:
        if self.fits and self.step_time is None:
            raise ValueError("fits is true, but step_time is empty. Fill it in")
        return self

    @property
    def case(self) -> tuple[str, str]:
        return self.graph, self.cluster

    @property
    def identity(self) -> tuple[object, ...]:
        """The key of a run. No two rows of one file may share it."""
        return self.case, self.placer, self.budget_title, self.budget, self.seed

    @property
    def progress(self) -> list[tuple[float, float]]:
        """Seconds and step time of each improvement. The last is the final plan's."""
        if not self.fits or self.step_time is None:
            return []
        points = [(at, time) for at, _, time in self.curve] or [(self.search_seconds, self.step_time)]
        return [*points[:-1], (points[-1][0], self.step_time)]


def write_results(rows: Sequence[Row], path: PathLike) -> None:
    others = sorted({_OTHER_MODEL + name for row in rows for name in row.other_step_times})
    columns = [name for one in Row.model_fields for name in (others if one == "other_step_times" else [one])]
    lines = [
        dict(row) | {_OTHER_MODEL + name: time for name, time in row.other_step_times.items()} for row in rows
    ]
    write_csv(path, lines, columns)


def results_file(path: PathLike) -> Path:
    path = as_path(path)
    return path / RESULTS_FILE if path.is_dir() else path


def read_results(path: PathLike) -> list[Row]:
    """Read results.csv, or the one in a folder. Columns beyond `REQUIRED` may be missing."""
    path, rows = results_file(path), dict[tuple[object, ...], Row]()
    for line, values in read_records(path, REQUIRED):
        with located(f"{path}: line {line}"):
            others = {n.removeprefix(_OTHER_MODEL): values[n] for n in values if n.startswith(_OTHER_MODEL)}
            row = validate(Row, values | {"other_step_times": others})
            if rows.setdefault(row.identity, row) is not row:
                raise LaplacerError(f"{row.placer} has run on {row.graph} with this seed above. Drop one.")
    return list(rows.values())
