"""The SciPy operator that runs a layout."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from laplacer.errors import LaplacerError
from laplacer.spmv.layout import Block, Layout
from laplacer.spmv.matrix import KERNEL_DTYPES, Rows
from laplacer.spmv.runners import make_runner
from laplacer.spmv.threads import run_together


class ShapeError(LaplacerError, ValueError):
    """A vector of the wrong shape. It is a ValueError too, as SciPy's is."""


class SparseOperator(LinearOperator):
    """A matrix held as blocks on devices: `op @ x`, for x of shape (n,) or (n, vectors).

    `print(op)` shows the blocks. Made by `optimize`.
    """

    def __init__(self, matrix: sparse.csr_array, layout: Layout) -> None:
        super().__init__(matrix.dtype, matrix.shape)
        self.layout = layout
        self._matrix = matrix
        rows = Rows.of(matrix)
        self._stored_dtype = rows.values.dtype
        self._runners = [
            make_runner(
                layout.devices[used], rows, [block for block in layout.blocks if block.device == used]
            )
            for used in layout.devices_used
        ]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.layout.blocks

    @property
    def predicted_time(self) -> float:
        return self.layout.predicted_time

    def dot(self, x: Any) -> Any:
        if isinstance(x, LinearOperator) or np.isscalar(x):
            return super().dot(x)
        x = self._checked(x)
        return self._matrix @ x if sparse.issparse(x) else self._multiply(x)

    def matvec(self, x: Any) -> NDArray:
        x = self._checked(x)
        if x.ndim == 2 and x.shape[1] != 1:
            raise ShapeError(f"x has shape {x.shape}, but matvec takes one vector. Use op @ x for several.")
        return self._multiply(x)

    def matmat(self, x: Any) -> NDArray:
        return super().matmat(self._checked(x))

    def _checked(self, x: Any) -> Any:
        x = x if sparse.issparse(x) else np.asarray(x)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ShapeError(
                f"x has shape {x.shape}, but the matrix has shape {self.shape}. "
                f"Give a vector of shape ({self.shape[1]},), or several as ({self.shape[1]}, k)."
            )
        if x.dtype.kind not in "biufc":
            raise LaplacerError(f"x has dtype {x.dtype}. Give numbers.")
        return x

    def _multiply(self, x: NDArray) -> NDArray:
        dtype = np.result_type(self.dtype, x.dtype)
        if dtype not in KERNEL_DTYPES or not x.size:
            return self._matrix @ x
        if x.ndim == 2 and x.shape[1] == 1:
            return self._multiply(x[:, 0])[:, None]
        # A read-only array would be one more type for every kernel to compile.
        vectors = np.require(x, np.result_type(dtype, self._stored_dtype), ["C", "A", "W"])
        y = np.empty((self.shape[0], *x.shape[1:]), vectors.dtype)
        if run_together([partial(runner.multiply, vectors, y) for runner in self._runners]):
            return self._matrix @ x  # only the unpadded matrix tells a true NaN from 0 × inf
        return y.astype(dtype, copy=False)

    def _matmat(self, x: Any) -> NDArray:
        return self.dot(x)

    @cached_property
    def _conjugate(self) -> sparse.csc_array:
        return self._matrix.T.conj(copy=False)

    def _rmatvec(self, x: NDArray) -> NDArray:
        return self._conjugate @ x

    _rmatmat = _rmatvec

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._matrix, self.layout)

    def __repr__(self) -> str:
        return str(self.layout)
