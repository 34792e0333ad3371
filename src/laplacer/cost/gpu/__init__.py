"""How long a GPU takes for an op of given sizes. docs/op-times.md describes the model.

`products` and `streams` turn an op into kernels, `formulas` times those, and `coefficients` holds what was
fitted. `estimate` does all of it for a graph.
"""

from laplacer.cost.gpu.coefficients import typical_error
from laplacer.cost.gpu.optimizers import optimizer_seconds

__all__ = ["optimizer_seconds", "typical_error"]
