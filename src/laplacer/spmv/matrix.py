"""The one form in which a matrix is held here: sorted CSR that the kernels can trust."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from laplacer.errors import LaplacerError

MAX_SIDE = 2**31 - 1
KERNEL_DTYPES = tuple(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))


class Rows(NamedTuple):
    """Consecutive rows of a CSR matrix. `starts` indexes the whole matrix's `columns` and `values`."""

    starts: NDArray
    columns: NDArray
    values: NDArray

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "Rows":
        unsigned = f"u{matrix.indices.itemsize}"
        dtype = matrix.dtype
        if dtype not in KERNEL_DTYPES:
            dtype = np.dtype(complex if dtype.kind == "c" else float)
        return cls(
            matrix.indptr.view(unsigned), matrix.indices.view(unsigned), np.asarray(matrix.data, dtype)
        )

    def between(self, start: int, stop: int) -> "Rows":
        return self._replace(starts=self.starts[start : stop + 1])


def canonical(matrix: Any) -> sparse.csr_array:
    """A checked copy with sorted columns and summed duplicates. Explicit zeros stay."""
    if not sparse.issparse(matrix):
        raise LaplacerError(
            f"matrix is a {type(matrix).__name__}. Make it sparse: scipy.sparse.csr_array(matrix)."
        )
    if matrix.ndim != 2:
        raise LaplacerError(f"matrix has shape {matrix.shape}. Reshape it to two dimensions.")
    if max(matrix.shape) > MAX_SIDE:
        raise LaplacerError(
            f"matrix has shape {matrix.shape}, past the limit of {MAX_SIDE:,} a side. Split it."
        )
    try:
        rows = sparse.csr_array(matrix.tocsr(copy=True))
        rows.check_format(full_check=True)  # the kernels do not check bounds
    except ValueError as error:
        raise LaplacerError(f"matrix is malformed: {error}. Build it again from its entries.") from None
    rows.sum_duplicates()
    index = np.int32 if rows.nnz <= MAX_SIDE else np.int64
    rows.indptr, rows.indices = np.asarray(rows.indptr, index), np.asarray(rows.indices, index)
    return rows
