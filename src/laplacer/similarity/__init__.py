"""How alike two graphs are, as wholes and node by node."""

from laplacer.similarity.base_kernels import KroneckerDelta, SquareExponential
from laplacer.similarity.groups import group_graph
from laplacer.similarity.kernel import MarginalizedGraphKernel, placement_kernel

__all__ = [
    "KroneckerDelta",
    "MarginalizedGraphKernel",
    "SquareExponential",
    "group_graph",
    "placement_kernel",
]
