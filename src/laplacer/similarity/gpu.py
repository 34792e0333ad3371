"""The Triton back end: conjugate gradients on a batch of pairs at once, around `gpu_kernel.walk`."""

import numpy as np
import torch
from torch import Tensor

from laplacer.errors import LaplacerError, import_extra
from laplacer.similarity.packing import Packed

_NODE_PAIRS_PER_BATCH = 1 << 24


class TritonSolver:
    def __init__(self, graphs: Packed, tolerance: float, limit: int) -> None:
        import_extra("triton", "gpu")
        from laplacer.similarity.gpu_kernel import triton, walk

        interpreted = not isinstance(walk, triton.JITFunction)
        if not (interpreted or torch.cuda.is_available()):
            raise LaplacerError(
                "backend='triton' found no CUDA device. Use backend='cpu', or start Python with "
                "TRITON_INTERPRET=1 to check the kernel slowly on the CPU."
            )
        self.walk, self.tolerance, self.limit, self.tiled = walk, tolerance, limit, graphs.tiled
        self.device = torch.device("cpu" if interpreted else "cuda")
        self.blocks = np.diff(graphs.first_block)
        self.arrays = {
            name: torch.as_tensor(value, device=self.device) for name, value in graphs._asdict().items()
        }

    def sums(self, pairs: np.ndarray) -> np.ndarray:
        """The kernel of each pair, or NaN where the solver did not converge."""
        # A batch is padded to its largest graphs, so it holds only sizes within a factor of two.
        classes, class_of = np.unique(np.ceil(np.log2(self.blocks[pairs])), axis=0, return_inverse=True)
        out = np.empty(len(pairs))
        for k, exponents in enumerate(classes):
            members = np.flatnonzero(class_of == k)
            step = max(1, int(_NODE_PAIRS_PER_BATCH / (64 * 2 ** exponents.sum())))
            for batch in np.split(members, range(step, len(members), step)):
                out[batch] = self._solve(pairs[batch]).sum((1, 2), dtype=torch.float64).cpu().numpy()
        return out

    def nodal(self, a: int, b: int) -> np.ndarray:
        """x for one pair, padded and in packed order; NaN if the solver did not converge."""
        return self._solve(np.array([[a, b]]))[0].cpu().numpy()

    def _solve(self, pairs: np.ndarray) -> Tensor:
        """The iteration of `cpu_kernels._solve`. A pair that has converged stands still."""
        (degree_a, features_a), (degree_b, features_b) = self._nodes(pairs[:, 0]), self._nodes(pairs[:, 1])
        degrees = degree_a[:, :, None] * degree_b[:, None, :]
        alike, mismatch = torch.ones_like(degrees), self.arrays["node_mismatch"]
        for f in range(features_a.shape[1]):
            gap = features_a[:, f, :, None] - features_b[:, f, None, :]
            alike *= torch.where(gap == 0, 1, mismatch[f]) if f < len(mismatch) else torch.exp(-gap * gap)
        root = alike.sqrt_()
        unit = torch.where(degrees > 0, root / degrees, 0)
        r = degrees.mul_(root)
        u, p, y = torch.zeros_like(r), r.clone(), torch.zeros_like(r)
        squares, goal = _dot(r, r), self.tolerance**2 * _dot(r * unit, r * unit)
        members = torch.as_tensor(np.ascontiguousarray(pairs), device=self.device)
        for iteration in range(self.limit + 1):
            running = ~(_dot(r * unit, r * unit) <= goal)  # a NaN never counts as converged
            if iteration == self.limit or not running.any():
                break
            self._multiply(root * p, y, members, running)
            image = p - root * y
            alpha = torch.where(running, squares / _dot(p, image), 0).to(r.dtype)
            u += alpha * p
            r -= alpha * image
            squares, previous = _dot(r, r), squares
            p = r + torch.where(running, squares / previous, 0).to(r.dtype) * p
        return torch.where(running, torch.nan, u * unit)

    def _nodes(self, graphs: np.ndarray) -> tuple[Tensor, Tensor]:
        """√d (graphs, nodes) and features (graphs, features, nodes), padded to the largest graph."""
        first, members = self.arrays["first_block"], torch.as_tensor(graphs, device=self.device)
        block = first[members, None] + torch.arange(self.blocks[graphs].max(), device=self.device)
        inside = block < first[members + 1, None]
        degree = self.arrays["root_degree"][block * inside] * inside[..., None]
        return degree.flatten(1), self.arrays["node_features"][block * inside].transpose(1, 2).flatten(2)

    def _multiply(self, p: Tensor, y: Tensor, pairs: Tensor, running: Tensor) -> None:
        names = ("first_block", "first_strip", "column", "weight", "edge_features", "edge_mismatch", "mask")
        self.walk[(p.numel() // 64,)](
            *(p, y, pairs, running.to(torch.int32), p.shape[1] // 8, p.shape[2] // 8),
            *(self.arrays[name] for name in names),
            FEATURES=self.arrays["edge_features"].shape[1],
            LABELS=len(self.arrays["edge_mismatch"]),
            STRIPS=8 if self.tiled else 1,
        )


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() * b).sum((1, 2), keepdim=True)
