"""Finding the matrix of links and the GPUs' names among other pasted output."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem.kinds import read_gpu_name

PASTE_IT_ALL = "Paste the whole output of `nvidia-smi topo -m`."
LINK_CODE = re.compile(r"NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS|SOC")
_PEER_ACCESS_CODES = {"OK", "CNS", "GNS", "TNS", "NS", "U"}  # of `nvidia-smi topo -p2p`
# The header is underlined. Pasting may drop the escape byte, or show it as something else.
_STYLE = re.compile(r"(?:\x1b|\^\[|[\ufffd␛]|\\(?:e|x1b|033))?\[[\d;]{1,12}m")
_GPU = re.compile(r"GPU\d{1,9}")
_LISTED = re.compile(r"(?:^|: )GPU (\d{1,9}): ([^(]{1,200})(\(UUID|$)")  # `nvidia-smi -L`, or collect_env


class Matrix(NamedTuple):
    line: int  # where it starts
    columns: int  # the GPUs that its header names
    rows: list[tuple[int, list[str]]]  # each GPU's line number and cells

    def codes(self) -> set[str]:
        return {cell for _, cells in self.rows for cell in cells[1:]}


def is_topology(text: str) -> bool:
    return any(re.match(r"GPU\d+ ", line) for _, line in _lines(text))


def link_matrices(text: str) -> list[Matrix]:
    """The matrices of links in the text; it is refused if it has none.

    Peer-access matrices, network cards, legends and all other lines are passed over.
    """
    matrices = [one for one in _matrices(text) if "X" in one.codes()]
    if with_links := [one for one in matrices if any(map(LINK_CODE.fullmatch, one.codes()))]:
        return with_links
    # What is left is a single GPU's, or so damaged that its reader can say where.
    if others := [one for one in matrices if not one.codes() & _PEER_ACCESS_CODES]:
        return others[:1]
    if matrices:
        raise LaplacerError(f"line {matrices[0].line}: this shows peer access, not links. {PASTE_IT_ALL}")
    raise LaplacerError(f"no matrix has a row such as `GPU0  X  NV4`. {PASTE_IT_ALL}")


def listed_gpus(text: str) -> dict[int, str]:
    """The name of each GPU that has one, by its number."""
    names = dict[int, str]()
    for number, line in _lines(text):
        if not (found := _LISTED.search(line)):
            continue
        gpu, name = int(found[1]), found[2].strip()
        is_name = found[3] or name.startswith(("NVIDIA ", "Tesla ")) or read_gpu_name(name)
        if is_name and names.setdefault(gpu, name) != name:
            raise LaplacerError(
                f"line {number}: GPU {gpu} is {name!r} here, but {names[gpu]!r} above. Keep one list."
            )
    return names


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, with single spaces, and without the marks of a Markdown quote or table."""
    for number, line in enumerate(_STYLE.sub("", text).splitlines(), 1):
        yield number, " ".join(line.replace("|", " ").split()).lstrip("> `")


def _matrices(text: str) -> list[Matrix]:
    matrices = list[Matrix]()
    for number, line in _lines(text):
        cells = line.upper().rstrip("`").split()
        starts_with_gpu = bool(cells and _GPU.fullmatch(cells[0]))
        has_code = len(cells) > 1 and (cells[1] == "X" or bool(LINK_CODE.fullmatch(cells[1])))
        if starts_with_gpu and (has_code or "X" in cells):
            if not matrices or (cells[0] == "GPU0" and matrices[-1].rows):  # its header was cut off
                matrices.append(Matrix(number, 0, []))
            matrices[-1].rows.append((number, cells))
        elif "GPU0" in cells:  # a prompt or a title may stand before the header
            columns = list(takewhile(_GPU.fullmatch, cells[cells.index("GPU0") :]))
            matrices.append(Matrix(number, len(columns), []))
    return matrices
