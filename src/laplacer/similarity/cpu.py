"""The CPU back end: threads over pairs of graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from laplacer.similarity.cpu_kernels import LANES, Scratch, solve_pairs
from laplacer.similarity.packing import Packed

_MEMO_VALUES = 1 << 19
_NODE_PAIRS_PER_TASK = 200_000  # tens of milliseconds, so threads share evenly and Ctrl-C is quick


class CpuSolver:
    def __init__(self, graphs: Packed, tolerance: float, limit: int, threads: int) -> None:
        self.graphs, self.tolerance, self.limit, self.threads = graphs, tolerance, limit, threads
        self.sizes = LANES * np.diff(graphs.first_block)

    def sums(self, pairs: np.ndarray) -> np.ndarray:
        """The kernel of each pair, or NaN where the solver did not converge."""
        task = np.cumsum(self.sizes[pairs].prod(axis=1)) // _NODE_PAIRS_PER_TASK
        tasks = np.split(pairs, np.flatnonzero(np.diff(task)) + 1)
        with ThreadPoolExecutor(self.threads) as pool:
            return np.concatenate(list(pool.map(lambda part: self._run(part)[0], tasks)))

    def nodal(self, a: int, b: int) -> np.ndarray:
        """x for one pair, padded and in packed order; NaN if the solver did not converge."""
        (total,), x = self._run(np.array([[a, b]]))
        return x.reshape(self.sizes[a], self.sizes[b]) + 0 * total

    def _run(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        largest, strips = self.sizes[pairs].prod(axis=1).max(), np.diff(self.graphs.first_strip).max()
        scratch = Scratch(
            self._aligned(7 * largest).reshape(7, -1),
            self._aligned(LANES * strips),
            self._aligned(_MEMO_VALUES),
        )
        out = np.empty(len(pairs))
        solve_pairs(self.graphs, np.ascontiguousarray(pairs), self.tolerance, self.limit, scratch, out)
        return out, scratch.vectors[0]

    def _aligned(self, count: int) -> np.ndarray:
        """Starts on a cache line, so that no vector straddles two."""
        spare = np.empty(count + 16, self.graphs.weight.dtype)
        return spare[-spare.ctypes.data % 64 // spare.itemsize :][:count]
