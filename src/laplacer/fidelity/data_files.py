"""Reading the published measurements, and dealing them into splits."""

import csv
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from laplacer.errors import LaplacerError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
Row = dict[str, str]
Case = TypeVar("Case")


def split_of(key: str) -> str:
    """Half for fitting, a quarter for choosing the model's form, and a quarter for reporting."""
    return (TRAIN, TRAIN, VALIDATION, TEST)[zlib.crc32(key.encode()) % 4]


def read_cases(path: Path, cases_of: Callable[[Row], Iterable[Case]]) -> list[Case]:
    """The cases in each row of a CSV file. A file that is not there has none."""
    if not path.exists():
        return []
    cases: list[Case] = []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        try:
            for row in rows:
                cases += cases_of(row)
        except (KeyError, ValueError, ZeroDivisionError, csv.Error) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else error
            raise LaplacerError(
                f"{path}, line {rows.line_num}: {fault}. docs/op-times.md describes these files."
            ) from error
    return cases


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(f"{text} is not a positive number")
    return float(text)
