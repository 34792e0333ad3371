"""The marginalized graph kernel, as a function and as a scikit-learn transformer."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

import networkx as nx
import numba
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats
from laplacer.similarity.base_kernels import BaseKernel, KroneckerDelta, SquareExponential
from laplacer.similarity.cpu import CpuSolver
from laplacer.similarity.packing import node_order, pack
from laplacer.similarity.reading import Arcs, Attributes, read_graph

if TYPE_CHECKING:
    from laplacer.similarity.gpu import TritonSolver

AnyGraph: TypeAlias = Graph | nx.Graph
MAX_NODE_PAIRS = 50_000_000  # 56 bytes each in float64
_TOLERANCE = {"float64": 1e-9, "float32": 1e-6}
_SMALLEST_Q = {"float64": 1e-8, "float32": 1e-3}  # rounding errors grow as 1 / q


class MarginalizedGraphKernel(TransformerMixin, BaseEstimator):
    """How alike the random walks on two graphs are (solver of Tang et al., IPDPS 2020).

        D = diag(d ⊗ d′) / (1 − q)²    V = diag(κv(i, i′))    W[ii′, jj′] = A[i, j] A′[i′, j′] κe(ij, i′j′)
        (D V⁻¹ − W) x = D 1            K = Σ x

    `q` is the chance that a walk stops at each step. `node_kernel` (κv) and `edge_kernel` (κe) map
    attribute names to base kernels, which are multiplied; `{}` is the constant 1. They default to
    `{"label": KroneckerDelta(0.5)}` and `{"x": SquareExponential(1.0)}`, reading 0 where one is missing.
    A `Graph` is compared as its `group_graph`. docs/similarity.md describes the other settings.
    """

    def __init__(
        self,
        q: float = 0.05,
        node_kernel: Mapping[str, BaseKernel] | None = None,
        edge_kernel: Mapping[str, BaseKernel] | None = None,
        normalize: bool = False,
        *,
        backend: str = "cpu",
        dtype: Any = "float64",
        layout: str = "auto",
        tol: float | None = None,
        max_iter: int = 10_000,
        n_jobs: int | None = None,
    ) -> None:
        self.q, self.node_kernel, self.edge_kernel, self.normalize = q, node_kernel, edge_kernel, normalize
        self.backend, self.dtype, self.layout = backend, dtype, layout
        self.tol, self.max_iter, self.n_jobs = tol, max_iter, n_jobs
        self._check_settings()

    def __call__(self, X: Iterable[AnyGraph], Y: Iterable[AnyGraph] | None = None) -> Floats:
        """The Gram matrix: a row for each graph of X, and a column for each of Y (X if left out)."""
        left = _named("X", X)
        graphs = left | ({} if Y is None else _named("Y", Y))
        rows = np.arange(len(left))
        columns = rows if Y is None else np.arange(len(left), len(graphs))
        gram = np.empty((len(rows), len(columns)))
        if not gram.size:
            return gram
        i, j = np.triu_indices(len(rows)) if Y is None else np.indices(gram.shape).reshape(2, -1)
        pairs = np.stack([rows[i], columns[j]], axis=1)
        if self.normalize and Y is not None:
            pairs = np.concatenate([pairs, np.arange(len(graphs)).repeat(2).reshape(-1, 2)])
        values = self._solver(graphs, pairs)[0].sums(pairs)
        self._check_converged(values, graphs, pairs)
        gram[i, j] = values[: len(i)]
        if Y is None:
            gram[j, i] = values
        if self.normalize:
            own = gram.diagonal() if Y is None else values[len(i) :]
            gram /= np.sqrt(np.outer(own[rows], own[columns]))
        return gram

    def nodal(self, a: AnyGraph, b: AnyGraph) -> Floats:
        """How alike the walks from each node of `a` and each of `b` are, (n, n′), in the graphs' own order.

        These sum to the kernel. With `normalize`, each is divided by the root of both nodes' own values.
        """
        graphs = {"the first graph": a, "the second graph": b}
        pairs = np.array([[0, 1], [0, 0], [1, 1]] if self.normalize else [[0, 1]])
        solver, places = self._solver(graphs, pairs)
        x, *own = (solver.nodal(i, j)[np.ix_(places[i], places[j])].astype(float) for i, j in pairs)
        self._check_converged(np.array([values.sum() for values in (x, *own)]), graphs, pairs)
        return x / np.sqrt(np.outer(own[0].diagonal(), own[1].diagonal())) if own else x

    def fit(self, X: Iterable[AnyGraph], y: object = None) -> "MarginalizedGraphKernel":
        self.graphs_ = list(_named("X", X).values())
        return self

    def transform(self, X: Iterable[AnyGraph]) -> Floats:
        """The kernel between X and the fitted graphs, as `SVC(kernel="precomputed")` takes it."""
        if not hasattr(self, "graphs_"):
            raise LaplacerError("The kernel has no graphs to compare with. Call fit(graphs) first.")
        return self(X, self.graphs_)

    def fit_transform(self, X: Iterable[AnyGraph], y: object = None) -> Floats:
        return self(self.fit(X).graphs_)

    def _solver(
        self, graphs: Mapping[str, AnyGraph], pairs: np.ndarray
    ) -> tuple["CpuSolver | TritonSolver", list[np.ndarray]]:
        """A solver over the graphs, and where it keeps each one's nodes."""
        self._check_settings()  # again, as scikit-learn's set_params goes round __init__
        nodes, edges = self._attributes()
        arcs = [read_graph(graph, name, nodes, edges) for name, graph in graphs.items()]
        _check_size(arcs, list(graphs), pairs)
        tiled = self.layout == "tiles" or (self.layout == "auto" and self.backend == "triton")
        places = [np.argsort(node_order(graph, tiled)) for graph in arcs]
        dtype = np.dtype(self._precision)
        packed = pack(arcs, places, (nodes.mismatch, edges.mismatch), self.q, tiled, dtype)
        tolerance, limit = float(self.tol or _TOLERANCE[dtype.name]), int(self.max_iter)
        if self.backend == "triton":
            from laplacer.similarity.gpu import TritonSolver  # imports torch

            return TritonSolver(packed, tolerance, limit), places
        threads = numba.config.NUMBA_NUM_THREADS if self.n_jobs in (None, -1) else self.n_jobs
        return CpuSolver(packed, tolerance, limit, threads), places

    @property
    def _precision(self) -> str:
        return getattr(self.dtype, "__name__", str(self.dtype))

    def _attributes(self) -> tuple[Attributes, Attributes]:
        return (
            Attributes("node", self.node_kernel, {"label": KroneckerDelta(0.5)}),
            Attributes("edge", self.edge_kernel, {"x": SquareExponential(1.0)}),
        )

    def _check_settings(self) -> None:
        least = _SMALLEST_Q.get(self._precision, 0)
        rules = {
            "dtype": (self._precision in _TOLERANCE, "'float64' or 'float32'"),
            "q": (_within(self.q, least, 1), f"a number from {least} to 1 in {self._precision}"),
            "backend": (self.backend in ("cpu", "triton"), "'cpu' or 'triton'"),
            "layout": (self.layout in ("auto", "csr", "tiles"), "'auto', 'csr' or 'tiles'"),
            "tol": (self.tol is None or _within(self.tol, 1e-15, 0.1), "a number from 1e-15 to 0.1"),
            "max_iter": (_within(self.max_iter, 1, 10**9, Integral), "a whole number of 1 or more"),
            "n_jobs": (
                self.n_jobs in (None, -1) or _within(self.n_jobs, 1, 4096, Integral),
                "1 or more threads",
            ),
        }
        for name, (fine, allowed) in rules.items():
            if not fine:
                raise LaplacerError(
                    f"MarginalizedGraphKernel has {name}={getattr(self, name)!r}. Give {allowed}."
                )
        self._attributes()

    def _check_converged(self, values: np.ndarray, graphs: Mapping[str, AnyGraph], pairs: np.ndarray) -> None:
        if not np.isfinite(values).all():
            a, b = (list(graphs)[graph] for graph in pairs[np.isfinite(values).argmin()])
            raise LaplacerError(
                f"The kernel of {a} and {b} did not converge in {self.max_iter} iterations. "
                "Raise max_iter, q or tol, or use float64."
            )


def placement_kernel(**settings: Any) -> MarginalizedGraphKernel:
    """The normalised kernel for `Graph`s: groups match by op type, share of the work and depth."""
    nodes = {"label": KroneckerDelta(0.3), "work": SquareExponential(1.0), "depth": SquareExponential(0.15)}
    defaults: dict[str, Any] = {"node_kernel": nodes, "normalize": True, "tol": 1e-6}
    return MarginalizedGraphKernel(**defaults | settings)


def _within(value: Any, low: float, high: float, kind: type = Real) -> bool:
    return isinstance(value, kind) and low <= float(value) <= high  # type: ignore[arg-type]


def _named(argument: str, graphs: Iterable[AnyGraph]) -> dict[str, AnyGraph]:
    if isinstance(graphs, Graph | nx.Graph) or not isinstance(graphs, Iterable):
        raise LaplacerError(f"{argument} is one {type(graphs).__name__}. Give a list of graphs.")
    return {f"{argument}[{index}]": graph for index, graph in enumerate(graphs)}


def _check_size(graphs: list[Arcs], names: list[str], pairs: np.ndarray) -> None:
    sizes = np.array([len(graph.node_features) for graph in graphs])
    a, b = pairs[sizes[pairs].prod(axis=1).argmax()]
    if sizes[a] * sizes[b] > MAX_NODE_PAIRS:
        raise LaplacerError(
            f"Comparing {names[a]} with {names[b]} takes {sizes[a]:,} × {sizes[b]:,} node pairs, and "
            f"the limit is {MAX_NODE_PAIRS:,}. Coarsen them first, as Graph.merge_groups does."
        )
