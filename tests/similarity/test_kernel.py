import subprocess
import sys
import tracemalloc

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from similarity.kernel_cases import (
    EDGES,
    NODES,
    PRECISION,
    check_against_dense,
    check_non_convergence,
    check_reference,
    dense_nodal,
    random_graph,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.svm import SVC

from laplacer.errors import LaplacerError
from laplacer.similarity import KroneckerDelta, MarginalizedGraphKernel, SquareExponential, cpu
from laplacer.similarity.reordering import count_tiles, tile_order

pytestmark = pytest.mark.slow

layouts = pytest.mark.parametrize("layout", ["csr", "tiles"])


def shuffled(graph, seed):
    nodes = list(graph.nodes(data=True))
    copy = nx.Graph()
    copy.add_nodes_from(nodes[k] for k in np.random.default_rng(seed).permutation(len(nodes)))
    copy.add_edges_from(graph.edges(data=True))
    return copy


@layouts
@pytest.mark.parametrize("dtype", PRECISION)
def test_reference_values(shared_data, layout, dtype):
    check_reference(shared_data / "reference" / "graph_kernel.json", layout=layout, dtype=dtype)


@layouts
@pytest.mark.parametrize("dtype", PRECISION)
@pytest.mark.parametrize("edges", [EDGES, {"label": KroneckerDelta(0)}, {}], ids=["both", "label", "none"])
def test_equals_a_dense_solve(layout, dtype, edges):
    check_against_dense([19, 26, 1, 8], edges, layout=layout, dtype=dtype)


@layouts
def test_edge_kernels_beyond_the_memo_are_recomputed(layout, monkeypatch):
    monkeypatch.setattr(cpu, "_MEMO_VALUES", 64)
    check_against_dense([19, 26], EDGES, layout=layout)


@pytest.mark.parametrize("nodes", [{"label": KroneckerDelta(0)}, {"x": SquareExponential(1e-3)}])
def test_nodes_with_nothing_in_common_score_zero(nodes):
    a, b = random_graph(9, 0), random_graph(12, 1)
    assert_allclose(
        MarginalizedGraphKernel(0.05, nodes, {}).nodal(a, b), dense_nodal(a, b, 0.05, nodes, {}), atol=1e-7
    )


def test_weights_of_very_different_sizes_keep_every_node_accurate():
    a, b = random_graph(12, 0), random_graph(14, 1)
    for k, attributes in enumerate([*a.edges.values(), *b.edges.values()]):
        attributes["weight"] = 10.0 ** (k % 13)
    expected = dense_nodal(a, b, 0.05, NODES, EDGES)
    assert_allclose(MarginalizedGraphKernel(0.05, NODES, EDGES).nodal(a, b), expected, atol=1e-6)


def test_without_labels_only_the_sizes_count():
    gram = MarginalizedGraphKernel(q=0.1)([nx.path_graph(5)], [nx.complete_graph(9), nx.empty_graph(3)])
    assert_allclose(gram, [[45 / (1 - 0.9**2), 15]])


@layouts
def test_the_gram_matrix_is_positive_semi_definite_and_ignores_node_order(layout):
    graphs = [random_graph(3 + 2 * seed, seed) for seed in range(14)]
    kernel = MarginalizedGraphKernel(0.05, NODES, EDGES, layout=layout)
    gram = kernel(graphs)
    assert np.linalg.eigvalsh(gram).min() > -1e-9 * gram.max()
    assert_allclose(kernel([shuffled(graph, 1) for graph in graphs], graphs), gram, rtol=1e-8)


def test_threads_do_not_change_a_bit(monkeypatch):
    monkeypatch.setattr(cpu, "_NODE_PAIRS_PER_TASK", 500)
    graphs = [random_graph(10 + seed, seed) for seed in range(8)]
    assert (MarginalizedGraphKernel(n_jobs=1)(graphs) == MarginalizedGraphKernel(n_jobs=3)(graphs)).all()


def test_normalised_nodes_are_most_like_their_own_copies():
    graph = random_graph(20, 0)
    copy, kernel = shuffled(graph, 1), MarginalizedGraphKernel(0.05, NODES, EDGES, normalize=True)
    nodal = kernel.nodal(copy, graph)
    assert nodal.argmax(axis=1).tolist() == list(copy)
    assert_allclose(nodal.max(axis=1), 1)
    graphs = [graph, random_graph(7, 2), random_graph(11, 3)]
    assert_allclose(kernel(graphs[:1], graphs[1:]), kernel(graphs)[:1, 1:])


def test_a_pipeline_tells_alternating_rings_from_halved_ones():
    def ring(half, alternating):
        graph = nx.cycle_graph(2 * half)
        nx.set_node_attributes(graph, {k: k % 2 if alternating else k // half for k in graph}, "label")
        return graph

    steps = Pipeline(
        [("kernel", MarginalizedGraphKernel(normalize=True)), ("svc", SVC(kernel="precomputed", C=100))]
    )
    search = GridSearchCV(steps, {"kernel__q": [1.0, 0.05]}, cv=2)
    search.fit([ring(half, kind) for half in range(4, 10) for kind in (0, 1)], [0, 1] * 6)
    assert search.best_params_ == {"kernel__q": 0.05}  # walks of no steps see the same labels in both
    assert search.predict([ring(11, 1), ring(12, 0)]).tolist() == [1, 0]


def test_non_convergence_is_an_error():
    check_non_convergence()


def test_memory_follows_the_node_pairs_and_not_the_edge_pairs():
    graph, kernel = random_graph(200, 0, degree=30), MarginalizedGraphKernel(q=0.9, tol=1e-3)
    kernel([random_graph(3, 0)])
    tracemalloc.start()
    kernel([graph])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 56 * 200**2 < peak < 56 * 200**2 + 6e6  # W would take 290 MB


def test_reordering_finds_hidden_cliques():
    graph = nx.convert_node_labels_to_integers(shuffled(nx.connected_caveman_graph(8, 8), 0))
    row, column = np.array(graph.to_directed().edges).T
    assert count_tiles(np.arange(64), row, column) > 60
    assert count_tiles(tile_order(64, row, column), row, column) == 8 + 2 * 8


def test_writing_the_defaults_out_changes_nothing():
    graphs = [nx.path_graph(3), nx.cycle_graph(4)]
    written = MarginalizedGraphKernel(0.05, {"label": KroneckerDelta(0.5)}, {"x": SquareExponential(1.0)})
    assert np.array_equal(written(graphs), MarginalizedGraphKernel()(graphs))


def edge(**attributes):
    return nx.Graph([("u", "v", attributes)])


@pytest.mark.parametrize(
    ("settings", "graphs", "message"),
    [
        ({"q": 0}, [], "q=0. Give a number"),
        ({"q": 1e-5, "dtype": np.float32}, [], "from 0.001 to 1 in float32"),
        ({"backend": "gpu"}, [], "backend='gpu'"),
        ({"node_kernel": KroneckerDelta()}, [], "Give a dict"),
        ({"edge_kernel": {"lable": KroneckerDelta()}}, [edge(label=1)], "Did you mean 'label'"),
        ({}, [edge(), edge(weight=-1)], r"X\[1\]: edge \('u', 'v'\) has weight=-1"),
        ({}, [edge(x=float("nan"))], "x=nan. Give a finite number"),
        ({"edge_kernel": {"x": KroneckerDelta()}}, [edge(x=[1])], "hashable"),
        ({}, [nx.DiGraph([(0, 1), (1, 0)])], "two edges between"),
        ({}, [nx.Graph()], "no nodes"),
        ({}, ["resnet50"], "of type str"),
        ({}, edge(), "Give a list"),
        ({}, [nx.empty_graph(8000)], "8,000 × 8,000 node pairs"),
    ],
)
def test_bad_input_is_refused(settings, graphs, message):
    with pytest.raises(LaplacerError, match=message):
        MarginalizedGraphKernel(**settings)(graphs)


def test_importing_does_not_import_torch():
    code = "import sys, laplacer.similarity; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
