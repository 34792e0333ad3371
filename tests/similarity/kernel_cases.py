"""Graphs, a dense twin of the solver, and the checks that every back end must pass.

As a script it runs them on Triton, whose interpreter must be chosen before anything imports it.
"""

import json
import math
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from laplacer.errors import LaplacerError
from laplacer.similarity import KroneckerDelta, MarginalizedGraphKernel, SquareExponential

NODES = {"x": SquareExponential(2.0), "label": KroneckerDelta(0.4)}
EDGES = {"x": SquareExponential(0.7), "label": KroneckerDelta(0.3)}
PRECISION = {"float64": 1e-6, "float32": 1e-4}


def random_graph(count, seed, degree=3):
    """With weights, a self-loop, and an isolated node if it has more than one."""
    rng = np.random.default_rng(seed)
    graph = nx.gnm_random_graph(count - 1, count * degree // 2, seed)
    graph.add_node(count - 1)
    graph.add_edge(0, 0)
    for attributes in (*graph.nodes.values(), *graph.edges.values()):
        attributes.update(label="abc"[rng.integers(3)], x=rng.normal(), weight=rng.uniform(0.2, 3))
    return graph


def alike(kernels, a, b):
    return math.prod(
        (1 if a[name] == b[name] else kernel.h)
        if isinstance(kernel, KroneckerDelta)
        else math.exp(-((a[name] - b[name]) ** 2) / (2 * kernel.length_scale**2))
        for name, kernel in kernels.items()
    )


def dense_nodal(a, b, q, nodes, edges):
    """Solves x = V (1 + D⁻¹ W x) with the product graph written out."""
    a, b = (nx.convert_node_labels_to_integers(graph).to_directed() for graph in (a, b))
    walk = np.zeros((len(a), len(b), len(a), len(b)))
    for i, j, e in a.edges(data=True):
        for k, m, f in b.edges(data=True):
            walk[i, k, j, m] = e.get("weight", 1) * f.get("weight", 1) * alike(edges, e, f)
    degrees = np.kron(*([d or 1 for _, d in graph.out_degree(weight="weight")] for graph in (a, b)))
    v = np.array([alike(nodes, u, w) for u in a.nodes.values() for w in b.nodes.values()])
    system = np.eye(len(v)) - ((1 - q) ** 2 * v / degrees)[:, None] * walk.reshape(len(v), -1)
    return np.linalg.solve(system, v).reshape(len(a), len(b))


def check_against_dense(sizes, edges, q=0.05, **settings):
    graphs = [random_graph(size, seed) for seed, size in enumerate(sizes)]
    kernel = MarginalizedGraphKernel(q, NODES, edges, **settings)
    expected = [dense_nodal(graphs[0], other, q, NODES, edges) for other in graphs[1:]]
    precision = PRECISION[kernel.dtype]
    assert_allclose(kernel.nodal(*graphs[:2]), expected[0], atol=precision)
    assert_allclose(kernel(graphs[:1], graphs[1:])[0], [x.sum() for x in expected], rtol=precision)


def check_reference(path, **settings):
    def graph(spec):
        built = nx.Graph()
        built.add_nodes_from(enumerate(spec["nodes"]))
        built.add_edges_from((edge["i"], edge["j"], edge | {"weight": edge["w"]}) for edge in spec["edges"])
        return built

    def kernels(spec):
        return {
            name: KroneckerDelta(k["h"]) if "h" in k else SquareExponential(k["length_scale"])
            for name, k in spec.items()
        }

    errors = []
    for case in json.loads(Path(path).read_text())["cases"]:
        a, b, expected = graph(case["g1"]), graph(case["g2"]), case["expected"]
        kernel = MarginalizedGraphKernel(
            case["q"], kernels(case["node_kernel"]), kernels(case["edge_kernel"]), **settings
        )
        (k11, k12), (_, k22) = kernel([a, b])
        found = {"k11": k11, "k12": k12, "k22": k22, "nodal12": kernel.nodal(a, b)}
        found["k12_normalized"] = kernel.set_params(normalize=True)([a, b])[0, 1]
        errors += [np.abs(found[name] - np.array(value)).max() for name, value in expected.items()]
    assert max(errors) < PRECISION[kernel.dtype]
    return max(errors)


def check_non_convergence(**settings):
    graphs = [random_graph(6, 0), random_graph(7, 1)]
    kernel = MarginalizedGraphKernel(max_iter=2, **settings)
    with pytest.raises(LaplacerError, match=r"X\[0\] and Y\[0\] did not converge in 2 iterations"):
        kernel(graphs[:1], graphs[1:])
    with pytest.raises(LaplacerError, match="did not converge"):
        kernel.nodal(*graphs)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print([check_reference(sys.argv[1], backend="triton", dtype=dtype) for dtype in PRECISION])
    else:
        check_against_dense([10, 9, 1], EDGES, q=0.5, backend="triton", tol=1e-7)
        check_against_dense([4, 9], EDGES, q=0.7, backend="triton", layout="csr", dtype="float32", tol=1e-5)
        check_against_dense([5, 3], {}, q=0.5, backend="triton", dtype="float32")
        check_non_convergence(backend="triton")
