"""Planning a sparse product, for devices that are here or for a described cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Cluster
from laplacer.problem.hardware import usable_cores
from laplacer.spmv.devices import described_workers, local_workers, names_in
from laplacer.spmv.formats import FORMATS
from laplacer.spmv.layout import Layout
from laplacer.spmv.matrix import Rows, canonical
from laplacer.spmv.model import DeviceModel
from laplacer.spmv.planner import choose_layout
from laplacer.spmv.product import SparseOperator

MIN_ENTRIES_TO_FIT = 1_000_000
# Fewer entries take less time than waking a thread does. A fit cannot measure that delay, because the
# calling thread runs such a short task itself.
MIN_ENTRIES_A_THREAD = 100_000


def optimize(
    matrix: Any,
    devices: Sequence[str] = ("cpu", "cpu"),
    *,
    formats: Sequence[str] = FORMATS,
    models: Mapping[str, DeviceModel] | None = None,
    fit: bool = True,
    use_all: bool = False,
) -> SparseOperator:
    """A `LinearOperator` for a SciPy sparse matrix, in the blocks and formats predicted to be quickest.

    Each "cpu" is a thread; "cuda:N" is a GPU. A device that would not pay its way stays idle, unless
    `use_all`. `models` gives models by device name. Otherwise a device type is fitted and cached the
    first time it meets a million entries; smaller matrices, or `fit=False`, make do with assumed rates.
    """
    formats, matrix = _checked(formats), canonical(matrix)
    workers = local_workers(devices, models or {}, fit and matrix.nnz >= MIN_ENTRIES_TO_FIT)
    threads = min(usable_cores(), max(matrix.nnz // MIN_ENTRIES_A_THREAD, 1))
    layout = choose_layout(Rows.of(matrix), matrix.shape[1], workers, formats, threads, use_all)
    return SparseOperator(matrix, layout)


def plan(
    matrix: Any,
    cluster: Cluster,
    *,
    formats: Sequence[str] = FORMATS,
    models: Mapping[str, DeviceModel] | None = None,
    use_all: bool = False,
) -> Layout:
    """The layout for a described cluster whose device 0 holds x and y. Nothing is built or run.

    `models` gives fitted models by device kind. Other kinds get rates assumed from their datasheets.
    """
    if not isinstance(cluster, Cluster):
        raise LaplacerError(f"cluster is {cluster!r}. Give a Cluster, such as laplacer.load_cluster(name).")
    formats, matrix = _checked(formats), canonical(matrix)
    workers = described_workers(cluster, models or {})
    return choose_layout(Rows.of(matrix), matrix.shape[1], workers, formats, len(workers), use_all)


def _checked(formats: Sequence[str]) -> list[str]:
    names = names_in(formats)
    for name in names or [""]:
        if name not in FORMATS:
            raise LaplacerError(f"unknown format {name!r}. {suggest(name, FORMATS)}")
    return names
