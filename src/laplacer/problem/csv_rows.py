"""Reading a CSV file with a header: the results of an experiment, or published measurements."""

import csv
import io
import reprlib
from collections.abc import Collection
from pathlib import Path

from laplacer.errors import LaplacerError
from laplacer.problem.files import MAX_FILE_BYTES, located, read_text

HEADER_FIRST = "The file needs the header first and commas between the columns."


def read_rows(path: Path, required: Collection[str], remedy: str) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by the column's name in lower case. Blank rows are skipped.

    `remedy` ends the refusal of a row that is not valid CSV, or has another length than the header.
    """
    csv.field_size_limit(MAX_FILE_BYTES)  # the curve of a long search is past the default
    text = io.StringIO(read_text(path, newline=""), newline="")  # a cell keeps its own line breaks
    reader, rows = csv.reader(text, strict=True), []
    with located(path):
        try:
            lines = (line for line in reader if any(cell.strip() for cell in line))
            header = [name.strip().casefold() for name in next(lines, [])]
            _check_header(header, required)
            for line in lines:
                if len(line) != len(header):
                    raise csv.Error(f"{len(line)} values for {len(header)} columns")
                rows.append((reader.line_num, dict(zip(header, line, strict=True))))
        except csv.Error as error:
            raise LaplacerError(f"line {reader.line_num}: {error}. {remedy}") from None
    return rows


def _check_header(header: list[str], required: Collection[str]) -> None:
    first_line = reprlib.repr(",".join(header))
    if missing := [name for name in required if name not in header]:
        raise LaplacerError(f"its first line, {first_line}, has no column {missing[0]!r}. {HEADER_FIRST}")
    if len(header) < 2:
        raise LaplacerError(f"its first line, {first_line}, names no columns. {HEADER_FIRST}")
    if len(set(header) - {""}) < len(header) - header.count(""):
        raise LaplacerError("two columns have one name. Drop one of them.")
