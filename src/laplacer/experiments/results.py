"""results.csv: one row per run, holding all that the tables and plots are made from."""

import csv
import io
import json
import reprlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from laplacer.errors import LaplacerError, printable
from laplacer.problem.files import (
    MAX_FILE_BYTES,
    PathLike,
    as_path,
    located,
    read_text,
    validate,
    write_atomic,
)
from laplacer.problem.units import Quantity

RESULTS_FILE = "results.csv"
REQUIRED = ("graph", "cluster", "placer", "seed", "step_time", "search_seconds", "evaluations", "fits")
_OTHER_MODEL = "step_time_"
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # a spreadsheet runs these, also in full width
_TEXT_MARK = "'"  # a spreadsheet takes what follows as text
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
        """What no two rows of one file share."""
        return self.case, self.placer, self.budget_title, self.budget, self.seed

    @property
    def progress(self) -> list[tuple[float, float]]:
        """Seconds and step time of each improvement. The last is the final plan's."""
        if not self.fits or self.step_time is None:
            return []
        points = [(at, time) for at, _, time in self.curve] or [(self.search_seconds, self.step_time)]
        return [*points[:-1], (points[-1][0], self.step_time)]


def _encode(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, separators=(",", ":"))
    # A spreadsheet skips blanks and unseen characters before a formula, and `_decode` drops outer blanks.
    is_bare = value == value.strip() and value[:1].isprintable()
    is_plain = is_bare and not value.startswith((*_FORMULA_STARTS, _TEXT_MARK))
    return printable(value if is_plain else _TEXT_MARK + value)


def _decode(cell: str) -> str:
    cell = cell.lstrip()
    return cell[1:] if cell.startswith(_TEXT_MARK) else cell.rstrip()


def _csv_line(cells: Iterable[str]) -> str:
    """Before Python 3.13, `csv` quotes a carriage return only if its lines end in one."""
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def write_results(rows: Sequence[Row], path: PathLike) -> None:
    others = sorted({_OTHER_MODEL + name for row in rows for name in row.other_step_times})
    columns = [name for one in Row.model_fields for name in (others if one == "other_step_times" else [one])]
    lines = [_csv_line(columns)]
    for row in rows:
        values = dict(row) | {_OTHER_MODEL + name: time for name, time in row.other_step_times.items()}
        lines.append(_csv_line(_encode(values.get(column)) for column in columns))
    write_atomic(path, "".join(lines))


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


def read_records(path: Path, required: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Each line's number, and its filled cells by column."""
    csv.field_size_limit(MAX_FILE_BYTES)  # a long search's curve is past the default
    text = io.StringIO(read_text(path, newline=""), newline="")  # a cell keeps its own line breaks
    reader, records = csv.reader(text, strict=True), []
    with located(path):
        try:
            lines = (line for line in reader if any(value.strip() for value in line))
            header = [name.strip().casefold() for name in next(lines, [])]
            if missing := [name for name in required if name not in header]:
                raise LaplacerError(
                    f"its first line, {reprlib.repr(','.join(header))}, has no column {missing[0]!r}. "
                    "Give a results.csv with the header first and commas between the columns."
                )
            if len(set(header) - {""}) < len(header) - header.count(""):
                raise LaplacerError("two columns have one name. Drop one of them.")
            for line in lines:
                if len(line) != len(header):
                    raise csv.Error(f"{len(line)} values for {len(header)} columns")
                cells = zip(header, map(_decode, line), strict=True)
                records.append((reader.line_num, {name: one for name, one in cells if one}))
        except csv.Error as error:
            raise LaplacerError(
                f"line {reader.line_num}: {error}. If it was cut short, delete it and rerun bench."
            ) from None
        if not records:
            raise LaplacerError("it holds no run. Run `laplacer bench` first.")
    return records
