"""Reading Matrix Market files."""

import io
import re

from scipy import sparse
from scipy.io import mminfo, mmread

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, read_text

MAX_ROWS = 2**28
_WHOLE = rb"[-+]?\d++"
_REAL = rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"pattern": [], "integer": [_WHOLE], "complex": [_REAL, _REAL]}


def read_matrix(path: PathLike) -> sparse.coo_array:
    """A `.mtx` or `.mtx.gz` file of any field and symmetry."""
    content = (read_text(path).strip() + "\n").encode()
    try:
        rows, columns, entries, storage, field, symmetry = mminfo(io.BytesIO(content))
        if max(rows, columns) > MAX_ROWS:
            raise ValueError(f"{rows:,} x {columns:,} is past the limit of {MAX_ROWS:,} a side")
        if entries > 2 * len(content):  # the reader allocates what the header promises
            raise ValueError(f"the header promises {entries:,} entries in {len(content):,} bytes")
        if symmetry != "general" and rows != columns:
            raise ValueError(f"a {symmetry} matrix must be square, not {rows} x {columns}")
        _check_entries(content, storage, field)
        if storage == "array" and not entries:  # SciPy would divide by zero, and end the process
            return sparse.coo_array((rows, columns))
        return sparse.coo_array(mmread(io.BytesIO(content.replace(b"+", b""))))  # SciPy refuses "+2"
    except (ValueError, OverflowError) as error:
        raise LaplacerError(
            f"{path}: not a usable Matrix Market file: {str(error).rstrip('.')}. "
            "Correct it, or save it again with scipy.io.mmwrite."
        ) from None


def _check_entries(content: bytes, storage: str, field: str) -> None:
    """SciPy drops the rest of a line that it does not expect: `1,5` and `1.0-100` would both be 1."""
    numbers = [_WHOLE] * (2 if storage == "coordinate" else 0) + _VALUES.get(field, [_REAL])
    header = rb"(?:[ \t]*+(?:%.*)?\n)*+.*\n"
    good = re.match(header + rb"(?:[ \t]*+(?:" + rb"[ \t]++".join(numbers) + rb"[ \t]*+)?\n)*+", content)
    if good and good.end() < len(content):
        number, line = content.count(b"\n", 0, good.end()) + 1, content[good.end() :].partition(b"\n")[0]
        raise ValueError(
            f"line {number}: {line.decode()[:60]!r} is not {len(numbers)} plain numbers separated by spaces, "
            f"as a {field} {storage} matrix has"
        )
