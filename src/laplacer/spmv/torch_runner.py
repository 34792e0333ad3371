"""The five formats as torch operations, for CUDA devices. `torch:cpu` runs the same code without one."""

import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from laplacer.errors import LaplacerError
from laplacer.spmv.formats import pack
from laplacer.spmv.layout import Block
from laplacer.spmv.matrix import Rows

# Adds a block's product to y (rows, vectors), given the block's own stretch of x (columns, vectors).
Step = Callable[[Tensor, Tensor], object]


def torch_device(name: str) -> torch.device:
    if name == "torch:cpu":
        return torch.device("cpu")
    index, count = int(name.removeprefix("cuda:")), torch.cuda.device_count()
    if index >= count:
        raise LaplacerError(
            f"device {name!r} is not there: torch sees {count} CUDA devices. "
            "Use 'cpu', or plan for a described cluster with laplacer.spmv.plan."
        )
    return torch.device("cuda", index)


def kind_and_memory(name: str) -> tuple[str, float]:
    """The device's type, and half of its free bytes: the operations below need room for temporaries."""
    device = torch_device(name)
    if device.type == "cpu":
        return name, float("inf")
    return torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0] / 2


def measure_link(name: str) -> tuple[float, float]:
    """Latency and seconds per byte of one copy, from round trips of ordinary host memory."""
    device, times = torch_device(name), []
    for host in (torch.zeros(1), torch.zeros(2**21)):
        trips = []
        for _ in range(7):
            began = time.perf_counter()
            host.copy_(host.to(device, copy=True))
            trips.append((time.perf_counter() - began) / 2)
        times.append(min(trips))
    return times[0], max(times[1] - times[0], 0) / host.nbytes


class TorchRunner:
    """Holds its blocks on the device. Each product moves only the stretch of x that they read."""

    def __init__(self, name: str, rows: Rows, blocks: Sequence[Block]) -> None:
        self._device, self._rows, self._blocks = torch_device(name), rows, blocks
        self._filled = [block for block in blocks if block.nonzeros]
        first = min((block.columns.start for block in self._filled), default=0)
        self._columns = slice(first, max((block.columns.stop for block in self._filled), default=0))
        self._steps: dict[np.dtype, list[list[Step]]] = {}
        self._steps_for(rows.values.dtype)

    def multiply(self, x: NDArray, y: NDArray) -> bool:
        top, left = self._blocks[0].rows.start, self._columns.start
        if x.ndim == 1:
            x, y = x[:, None], y[:, None]
        host_y = torch.from_numpy(y[top : self._blocks[-1].rows.stop])
        local_x = torch.from_numpy(x[self._columns]).to(self._device)
        local_y = torch.zeros_like(host_y, device=self._device)
        for block, steps in zip(self._filled, self._steps_for(x.dtype), strict=True):
            block_x = local_x[block.columns.start - left : block.columns.stop - left]
            for step in steps:
                step(block_x, local_y[block.rows.start - top : block.rows.stop - top])
        host_y.copy_(local_y)
        return any(block.width for block in self._filled) and bool(local_y.isnan().any())

    def _steps_for(self, dtype: np.dtype) -> list[list[Step]]:
        """torch's sparse product wants one dtype, so a wider vector gets blocks of its own."""
        if dtype not in self._steps:
            self._steps[dtype] = [self._upload(block, dtype) for block in self._filled]
        return self._steps[dtype]

    def _upload(self, block: Block, dtype: np.dtype) -> list[Step]:
        rows, left = self._rows.between(block.rows.start, block.rows.stop), block.columns.start

        def values(array: NDArray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array, dtype)).to(self._device)

        def indices(array: NDArray, origin: int = 0) -> Tensor:
            signed = array.astype(f"i{array.itemsize}") - origin
            return torch.from_numpy(np.ascontiguousarray(np.maximum(signed, 0))).to(self._device)

        def by_row(array: NDArray) -> NDArray:  # (groups, width, lanes) -> (width, rows)
            return array.transpose(1, 0, 2).reshape(array.shape[1], -1)[:, : len(block.rows)]

        if block.format == "csr":
            own = slice(int(rows.starts[0]), int(rows.starts[-1]))
            parts = (
                indices(rows.starts, own.start),
                indices(rows.columns[own], left),
                values(rows.values[own]),
            )
            return [_csr(*parts, (len(block.rows), len(block.columns)))]
        arrays = pack(rows, block.format, block.width)
        if block.format == "dia":
            return [_dia((arrays[0] - left).tolist(), values(by_row(arrays[1])))]
        steps = []
        if block.width:
            steps.append(_ell(indices(by_row(arrays[0]), left), values(by_row(arrays[1]))))
        if block.format != "ell":
            steps.append(_coo(indices(arrays[-3]), indices(arrays[-2], left), values(arrays[-1])))
        return steps


def _csr(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Step:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        matrix = torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)
    return lambda x, y: y[:, 0].add_(matrix @ x[:, 0]) if x.shape[1] == 1 else y.add_(matrix @ x)


def _coo(rows: Tensor, columns: Tensor, values: Tensor) -> Step:
    def step(x: Tensor, y: Tensor) -> None:
        for vector, out in zip(x.T, y.T, strict=True):  # one at a time bounds the temporaries
            out.index_add_(0, rows, vector.index_select(0, columns).mul_(values))

    return step


def _ell(columns: Tensor, values: Tensor) -> Step:
    def step(x: Tensor, y: Tensor) -> None:
        for vector, out in zip(x.T, y.T, strict=True):
            out.add_(vector.index_select(0, columns.view(-1)).view_as(values).mul_(values).sum(0))

    return step


def _dia(offsets: list[int], values: Tensor) -> Step:
    def step(x: Tensor, y: Tensor) -> None:
        for offset, diagonal in zip(offsets, values, strict=True):
            first, stop = max(0, -offset), min(len(y), len(x) - offset)
            y[first:stop].addcmul_(diagonal[first:stop, None], x[first + offset : stop + offset])

    return step
