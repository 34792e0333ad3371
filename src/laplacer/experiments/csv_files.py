"""Writing and reading CSV files in which a spreadsheet takes no name for a formula."""

import csv
import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError, printable
from laplacer.problem.csv_rows import read_rows
from laplacer.problem.files import PathLike, write_atomic

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # a spreadsheet runs these, also in full width
_TEXT_MARK = "'"  # a spreadsheet takes what follows as text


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


def write_csv(path: PathLike, lines: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Without `columns`, every key of `lines` is one."""
    columns = columns or list(dict.fromkeys(column for line in lines for column in line))
    rows = ([_encode(line.get(column)) for column in columns] for line in lines)
    write_atomic(path, "".join(map(_csv_line, (columns, *rows))))


def read_records(path: Path, required: Collection[str]) -> list[tuple[int, dict[str, str]]]:
    """Each line's number, and its filled cells by column."""
    rows = read_rows(path, required, "If it was cut short, delete it and rerun bench.")
    if not rows:
        raise LaplacerError(f"{path}: it holds no run. Run `laplacer bench` first.")
    return [
        (line, {name: value for name, cell in cells.items() if (value := _decode(cell))})
        for line, cells in rows
    ]
