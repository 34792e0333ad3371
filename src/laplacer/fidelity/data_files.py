"""Reading the published measurements, and dividing them into splits."""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from laplacer.errors import LaplacerError
from laplacer.problem.csv_rows import HEADER_FIRST, read_rows
from laplacer.problem.files import located

TRAIN, VALIDATION, TEST = "train", "validation", "test"
Row = dict[str, str]
Case = TypeVar("Case")
_SEE_DOCS = "docs/op-times.md describes these files."


def split_of(key: str) -> str:
    """Half for fitting, a quarter for choosing the model's form, and a quarter for reporting."""
    return (TRAIN, TRAIN, VALIDATION, TEST)[zlib.crc32(key.encode()) % 4]


def read_cases(path: Path, cases_of: Callable[[Row], Iterable[Case]]) -> list[Case]:
    """The cases in each row of a CSV file. A file that is not there has none."""
    if not path.exists():
        return []
    cases: list[Case] = []
    for line, cells in read_rows(path, (), _SEE_DOCS):
        row = {column: cell.strip() for column, cell in cells.items()}
        with located(f"{path}: line {line}"):
            try:
                cases += cases_of(row)
            except KeyError as error:
                if error.args[0] in row.values():  # a cell was looked up, such as a dtype or a model
                    raise LaplacerError(f"{error} is not known. {_SEE_DOCS}") from None
                raise LaplacerError(f"the column {error} is missing. {HEADER_FIRST} {_SEE_DOCS}") from None
            except (ValueError, ZeroDivisionError) as error:
                raise LaplacerError(f"{error}. {_SEE_DOCS}") from None
    return cases


def one_of(row: Row, column: str, *choices: str) -> str:
    """The keyword in a cell, in any letter case. Another word is refused, and never taken for "no"."""
    if (word := row[column].casefold()) not in choices:
        raise ValueError(f"{column} is {row[column]!r}, not {' or '.join(choices)}")
    return word


def flag(row: Row, column: str) -> bool:
    return one_of(row, column, "0", "1") == "1"


def is_training(row: Row) -> bool:
    return one_of(row, "mode", "train", "inference") == "train"


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(f"{text} is not a positive number")
    return float(text)
