"""The marginalized graph kernel on the CPU: against GraKeL, between layouts, and on a large Gram matrix."""

import json
import os
import subprocess
import sys
import time
from unittest.mock import patch

import networkx as nx
import numpy as np
import plain_numba
from common import best_seconds, options, table, write_result

from laplacer.similarity import MarginalizedGraphKernel
from laplacer.similarity.reordering import count_tiles, tile_order

NODES, LABELS = 50, 16
FAMILIES = {
    "random, p = 0.1": lambda seed: nx.gnp_random_graph(NODES, 0.1, seed),
    "small world, k = 4": lambda seed: nx.newman_watts_strogatz_graph(NODES, 4, 0.1, seed),
    "scale free, m = 6": lambda seed: nx.barabasi_albert_graph(NODES, 6, seed),
    "cliques of 8": lambda seed: nx.connected_caveman_graph(NODES // 8, 8),
}

# Run by an interpreter that has GraKeL, which need not share this one's NumPy. Only the pairs are timed.
PEER = """
import json, sys, time
import grakel, numpy
graphs = [[numpy.array(matrix), dict(enumerate(labels))] for matrix, labels in json.load(sys.stdin)]
result = {"version": grakel.__version__}
for method, count in (("baseline", 3), ("fast", 20)):
    kernel = grakel.RandomWalkLabeled(lamda=0.01, method_type=method).fit(graphs)
    times = []
    for other in kernel.X[1 : count + 1]:
        start = time.perf_counter()
        kernel.pairwise_operation(kernel.X[0], other)
        times.append(time.perf_counter() - start)
    result[method] = float(numpy.median(times))
print(json.dumps(result))
"""


def labelled_graphs(family, count):
    """With nodes in random order, random labels, and a random `x` on each edge."""
    rng = np.random.default_rng(0)
    graphs = []
    for seed in range(count):
        shape, graph = family(seed), nx.Graph()
        graph.add_nodes_from(
            (node, {"label": rng.integers(LABELS)}) for node in rng.permutation(len(shape)).tolist()
        )
        graph.add_edges_from((u, v, {"x": rng.normal()}) for u, v in shape.edges)
        graphs.append(graph)
    return graphs


def seconds_per_pair(graphs, repeats=2, **settings):
    """On one thread, with the reading and packing of the graphs."""
    kernel = MarginalizedGraphKernel(n_jobs=1, **settings)
    return best_seconds(lambda: kernel(graphs), repeats) / (len(graphs) * (len(graphs) + 1) // 2)


def against_grakel(python, graphs):
    given = [
        (nx.to_numpy_array(g).tolist(), [int(label) for _, label in g.nodes(data="label")]) for g in graphs
    ]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [python, "-c", PEER],
        input=json.dumps(given),
        stdout=subprocess.PIPE,
        text=True,
        env=one_thread,
        check=True,
    )
    peer = json.loads(done.stdout)
    ours = {
        "node labels, as GraKeL has": seconds_per_pair(graphs, edge_kernel={}),
        "node labels and edge `x`": seconds_per_pair(graphs),
    }
    rows = [
        [
            name,
            f"{1e3 * seconds:.3f}",
            *(f"{peer[method] / seconds:,.0f}×" for method in ("baseline", "fast")),
        ]
        for name, seconds in ours.items()
    ]
    return (
        f"Per pair on one thread, GraKeL {peer['version']}'s `RandomWalkLabeled` takes "
        f"{1e3 * peer['baseline']:,.0f} ms (`baseline`) and {1e3 * peer['fast']:.1f} ms (`fast`). "
        "It is a related kernel, so only times are compared. "
        f"Ours include reading the {len(graphs)} graphs; GraKeL's do not. Targets: 1,000× and 10×.",
        table(["attributes", "ms per pair", "against `baseline`", "against `fast`"], rows),
    )


def layout_row(name, family):
    graphs = labelled_graphs(family, 16)
    row, column = np.array(nx.convert_node_labels_to_integers(graphs[0]).to_directed().edges).T
    orders = (np.arange(len(graphs[0])), tile_order(len(graphs[0]), row, column))
    tiles = " → ".join(str(count_tiles(order, row, column)) for order in orders)
    csr, reordered = (seconds_per_pair(graphs, 1, layout=layout) for layout in ("csr", "tiles"))
    with patch("laplacer.similarity.packing.tile_order", lambda count, *_: np.arange(count)):
        as_given = seconds_per_pair(graphs, 1, layout="tiles")
    times = [f"{1e3 * seconds:.2f}" for seconds in (csr, as_given, reordered)]
    return [name, graphs[0].number_of_edges(), tiles, *times]


def gram_row(name, *lists):
    start = time.perf_counter()
    MarginalizedGraphKernel(n_jobs=2)(*lists)
    return [name, f"{time.perf_counter() - start:.1f}"]


def llvm_cell(graphs, **settings):
    kernel = MarginalizedGraphKernel(n_jobs=1, **settings)
    variant, expected = patch("laplacer.similarity.cpu.solve_pairs", plain_numba.solve_pairs), kernel(graphs)
    with variant:
        np.testing.assert_allclose(kernel(graphs), expected, rtol=1e-6)
    ours, theirs = plain_numba.best_cpu_seconds(lambda: kernel(graphs), variant, 5)
    return f"{theirs / ours:.2f}×"


def llvm_section():
    rows = []
    for name, family in FAMILIES.items():
        graphs = labelled_graphs(family, 16)
        rows.append([name, llvm_cell(graphs), llvm_cell(graphs, edge_kernel={})])
    return (
        plain_numba.HEADING,
        "The speed-up of a Gram matrix of 16 graphs with `simd.py`, over conjugate gradients in plain numba. "
        "Without edge features, the plain solver multiplies by each graph in turn, which is less work. "
        "CSR layout, CPU time on one thread, best of 5. `--llvm-only` measures this section alone.",
        table(["graphs", "node labels and edge `x`", "node labels"], rows),
    )


def main():
    parser = options(__doc__)
    parser.add_argument("--grakel-python", default=sys.executable, help="an interpreter that has GraKeL")
    parser.add_argument("--llvm-only", **plain_numba.OPTION)
    arguments = parser.parse_args()
    if arguments.llvm_only:
        plain_numba.replace_section("graph_kernel", *llvm_section())
        return
    graphs = labelled_graphs(FAMILIES["random, p = 0.1"], 400)
    write_result(
        "graph_kernel",
        "Marginalized graph kernel",
        f"Random graphs of {NODES} nodes (p = 0.1) with {LABELS} labels; default settings, float64.",
        *against_grakel(arguments.grakel_python, graphs[:40]),
        "A 200 × 200 Gram matrix with node labels and edge `x`, on 2 threads. Target: 20 s.",
        table(
            ["matrix", "seconds"],
            [
                gram_row("one list (20,100 pairs)", graphs[:200]),
                gram_row("two lists (40,000 pairs)", graphs[:200], graphs[200:]),
            ],
        ),
        "Layouts: ms per pair on one thread, over 16 graphs whose nodes come in random order. Times include "
        "reordering. Edges and tiles (before → after reordering) are those of the first graph.",
        table(
            ["graphs", "edges", "tiles", "CSR", "tiles", "reordered tiles"],
            [layout_row(*item) for item in FAMILIES.items()],
        ),
        *llvm_section(),
    )


if __name__ == "__main__":
    main()
