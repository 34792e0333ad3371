"""LPCA: time and memory at 100,000 nodes, and where iterating overtakes factorising."""

import resource
import time

import numpy as np
from common import table, write_result
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from threadpoolctl import threadpool_limits

from laplacer.nn.spectral import laplacian_pca
from laplacer.nn.spectral_iterative import CROSSOVER, NARROW, front_width, is_cheap_to_factorise

COMPONENTS = 16


def op_graph(size, rng):
    """A chain in which half the ops also read one of the 30 before them."""
    readers = np.arange(30, size, 2)
    skips = [readers - rng.integers(2, 30, len(readers)), readers]
    return np.hstack([[np.arange(size - 1), np.arange(1, size)], skips]), size


def cube(side):
    nodes = np.arange(side**3).reshape(side, side, side)
    pairs = [[nodes.take(range(s, side - 1 + s), axis).ravel() for s in (0, 1)] for axis in range(3)]
    return np.hstack(pairs), side**3


def random_graph(size, degree, rng):
    return rng.integers(size, size=(2, size * degree // 2)), size


def seconds(graph, solver):
    began = time.perf_counter()
    laplacian_pca(*graph, COMPONENTS, solver=solver)
    return time.perf_counter() - began


def compare(name, graph):
    edges, size = graph
    adjacency = sparse.csr_matrix((np.ones(edges.shape[1]), tuple(edges)), shape=(size, size))
    matrix = sparse.csr_matrix(laplacian((adjacency + adjacency.T).sign()))
    parts = connected_components(matrix)[0]
    width = front_width(matrix, parts)
    times = {solver: seconds(graph, solver) for solver in ("factorise", "iterate")}
    choice = "factorise" if is_cheap_to_factorise(matrix, parts) else "iterate"
    row = [name, f"{size:,}", f"{width:,.0f}", *(f"{t:.2f}" for t in times.values()), choice]
    return [*row, f"{times[choice] / min(times.values()):.2f}×"]


def main():
    rng = np.random.default_rng(0)
    large = seconds(op_graph(100_000, rng), "auto")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds(random_graph(300, 10, rng), "iterate")  # compiles
    graphs = [("op graph", op_graph(1000, rng)), *(("3-D grid", cube(side)) for side in (14, 21))]
    shapes = ((500, 10), (1000, 10), (2500, 10), (3000, 4), (1500, 200))
    graphs += [(f"random, degree {degree}", random_graph(size, degree, rng)) for size, degree in shapes]
    header = ["graph", "nodes", "front width", "factorise s", "iterate s", "choice", "against the quicker"]
    write_result(
        "lpca",
        "LPCA",
        f"{COMPONENTS} components, smooth reading, one BLAS thread, single runs.",
        f"A synthetic op graph of 100,000 nodes takes {large:.2f} s (target: under 3 s). The whole process "
        f"peaks at {peak / 1e9:.2f} GB, imports included (target: under 1 GB).",
        f"`auto` iterates where the front is wider than {NARROW} and width³ / nodes is over {CROSSOVER:,}. "
        "Those limits were read from graphs of these kinds.",
        table(header, [compare(name, graph) for name, graph in graphs]),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
