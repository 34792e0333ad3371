"""Reading Matrix Market files."""

import io
import re

from scipy import sparse
from scipy.io import mminfo, mmread

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, read_text

MAX_ROWS = 2**28


def read_matrix(path: PathLike) -> sparse.coo_array:
    """A `.mtx` or `.mtx.gz` file of any field and symmetry."""
    content = (read_text(path).strip() + "\n").encode()
    try:
        rows, columns, entries, _, field, symmetry = mminfo(io.BytesIO(content))
        if max(rows, columns) > MAX_ROWS:
            raise ValueError(f"{rows:,} x {columns:,} is past the limit of {MAX_ROWS:,} a side")
        if entries > 2 * len(content):  # the reader allocates what the header promises
            raise ValueError(f"the header promises {entries:,} entries in {len(content):,} bytes")
        if symmetry != "general" and rows != columns:
            raise ValueError(f"a {symmetry} matrix must be square, not {rows} x {columns}")
        _check_characters(content, field)
        return sparse.coo_array(mmread(io.BytesIO(content)))
    except (ValueError, OverflowError) as error:
        raise LaplacerError(
            f"{path}: not a usable Matrix Market file: {str(error).rstrip('.')}. "
            "Correct it, or save it again with scipy.io.mmwrite."
        ) from None


def _check_characters(content: bytes, field: str) -> None:
    """SciPy stops reading a number at a character that it does not expect: `1,5` would be 1."""
    header = re.match(rb"(?:[ \t]*(?:%.*)?\n)*", content)
    unexpected = rb"[^-+0-9\s]" if field == "integer" else rb"[^-+.0-9\seEinfatyINFATY]"
    if found := re.compile(unexpected).search(content, header.end() if header else 0):
        start, number = content.rfind(b"\n", 0, found.start()) + 1, content.count(b"\n", 0, found.start()) + 1
        line = content[start : content.find(b"\n", start)].decode()[:60]
        raise ValueError(f"line {number}: {line!r} is not plain {field} numbers separated by spaces")
