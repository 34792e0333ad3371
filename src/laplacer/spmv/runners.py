"""A device's share of a product."""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import NDArray

from laplacer.spmv import kernels
from laplacer.spmv.formats import pack
from laplacer.spmv.layout import Block
from laplacer.spmv.matrix import Rows


class Runner(Protocol):
    def multiply(self, x: NDArray, y: NDArray) -> bool:
        """Fill this device's rows of y, for one vector or several. True if padding may have made a NaN."""


def make_runner(device: str, rows: Rows, blocks: Sequence[Block]) -> Runner:
    if device == "cpu":
        return ThreadRunner(rows, blocks)
    from laplacer.spmv.torch_runner import TorchRunner

    return TorchRunner(device, rows, blocks)


class ThreadRunner:
    """Compiled kernels on the calling thread."""

    def __init__(self, rows: Rows, blocks: Sequence[Block]) -> None:
        self._span = slice(blocks[0].rows.start, blocks[-1].rows.stop)
        self._rows = rows.between(self._span.start, self._span.stop)
        self._steps = [
            (
                kernels.PRODUCTS[block.format],
                pack(rows.between(block.rows.start, block.rows.stop), block.format, block.width),
                slice(block.rows.start, block.rows.stop),
            )
            for block in blocks
        ]

    def multiply(self, x: NDArray, y: NDArray) -> bool:
        if x.ndim == 2:  # the vectors outweigh the matrix, so its format no longer matters
            kernels.csr_many(*self._rows, x, y[self._span])
            return False
        saw_nan = False
        for kernel, arrays, span in self._steps:
            saw_nan |= kernel(*arrays, x, y[span])
        return saw_nan
