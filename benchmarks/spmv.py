"""Sparse products on two CPU devices: prediction error, choice of format, and speed against SciPy."""

import os
import tempfile
import time
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numba
import numpy as np
import plain_numba
from common import options, table, write_result
from scipy import sparse
from scipy.spatial import KDTree

from laplacer import spmv
from laplacer.errors import LaplacerError
from laplacer.spmv import kernels
from laplacer.spmv.formats import pack
from laplacer.spmv.matrix import Rows
from laplacer.spmv.threads import run_together

TWO = ["cpu", "cpu"]


def stencil(side, dimensions, rng):
    """Finite differences on a grid, with coefficients that vary."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    grid = line
    for _ in range(dimensions - 1):
        grid = sparse.kronsum(grid, line, format="csr")
    grid.data *= rng.uniform(1, 2, grid.nnz)
    return grid


def banded(size, half_width, filled, rng):
    offsets = np.arange(-half_width, half_width + 1)
    values = rng.random((len(offsets), size)) * (rng.random((len(offsets), size)) < filled)
    return sparse.dia_array((values, offsets), shape=(size, size)).tocsr()


def power_law(size, entries, rng):
    """Chung-Lu: both ends of an entry are drawn by weights that give degrees an exponent of 2.3."""
    weights = rng.permutation(np.arange(1, size + 1) ** (-1 / 1.3))
    ends = [
        rng.permutation(np.repeat(np.arange(size), rng.multinomial(entries, weights / weights.sum())))
        for _ in "ij"
    ]
    return sparse.csr_array((rng.random(entries), tuple(ends)), shape=(size, size))


def mixed(rng):
    parts = [stencil(500, 2, rng), power_law(150_000, 1_000_000, rng), banded(60_000, 10, 1.0, rng)]
    return sparse.block_diag(parts, format="csr")


def laplacian(size, rng):
    """Of a random geometric graph, with its nodes sorted along one axis."""
    points = rng.random((size, 2))
    pairs = KDTree(points[points[:, 0].argsort()]).query_pairs((3 / size) ** 0.5, output_type="ndarray")
    edges = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(size, size))
    return sparse.csr_array(sparse.csgraph.laplacian(edges + edges.T))


MATRICES = {
    "2-D stencil": partial(stencil, 900, 2),
    "3-D stencil": partial(stencil, 100, 3),
    "banded": partial(banded, 120_000, 12, 1.0),
    "banded, 30% filled": partial(banded, 150_000, 30, 0.3),
    "power-law": partial(power_law, 300_000, 2_500_000),
    "power-law, large": partial(power_law, 1_000_000, 6_000_000),
    "mixed": mixed,
    "graph Laplacian": partial(laplacian, 300_000),
}


def with_narrow_indices(matrix):
    """SciPy at its best: sorted, with 32-bit indices."""
    matrix.sum_duplicates()
    indices = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sparse.csr_array((matrix.data, *indices), matrix.shape)


def race(jobs, rounds=8, repeats=4):
    """Each job's times. Jobs take turns, so that a slow spell of the machine falls on all of them."""
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            job()
            for _ in range(repeats):
                began = time.perf_counter()
                job()
                times[name].append(time.perf_counter() - began)
    return times


@numba.njit(nogil=True)
def read_all(words):
    total = 0
    for index in range(len(words)):
        total |= words[index]
    return total == 0


def read_bandwidth(size):
    """Bytes a second that two threads read from `size` bytes."""
    halves = np.array_split(np.ones(size // 8, np.int64), 2)
    job = partial(run_together, [partial(read_all, half) for half in halves])
    return size / min(race({"read": job}, rounds=3)["read"])


def compare(matrix, memory_bandwidth):
    x = np.random.default_rng(0).random(matrix.shape[1])
    chosen = spmv.optimize(matrix, TWO)
    setup = min(race({"setup": partial(spmv.optimize, matrix, TWO)}, rounds=1, repeats=2)["setup"])
    forced = {}
    for name in spmv.FORMATS:
        with suppress(LaplacerError):  # too much padding
            forced[name] = spmv.optimize(matrix, TWO, formats=[name], use_all=True)
    operators = {"chosen": chosen, "one": spmv.optimize(matrix, ["cpu"]), **forced}
    for operator in operators.values():
        np.testing.assert_allclose(operator @ x, matrix @ x, atol=1e-9)
    times = race({name: partial(op.__matmul__, x) for name, op in {"scipy": matrix, **operators}.items()})
    best = {name: min(taken) for name, taken in times.items()}
    errors = {name: operator.predicted_time / best[name] - 1 for name, operator in operators.items()}
    moved = sum(block.bytes for block in chosen.blocks) + x.nbytes
    saved = best["scipy"] - best["chosen"]
    return {
        "formats": " + ".join(dict.fromkeys(block.format.upper() for block in chosen.blocks)),
        "best": best,
        "errors": errors,
        "chose quickest": min(forced, key=best.get) in {block.format for block in chosen.blocks},
        "regret": best["chosen"] / min(best[name] for name in forced) - 1,
        "speedup": best["scipy"] / best["chosen"],
        "typical speedup": np.median(times["scipy"]) / np.median(times["chosen"]),
        "of memory": moved / best["chosen"] / memory_bandwidth,
        "of same size": moved / best["chosen"] / read_bandwidth(moved),
        "setup": setup,
        "repaid": f"{np.ceil(setup / saved):.0f}" if saved > 0 else "never",
    }


def small_matrices(folder):
    rows = []
    for path in sorted(folder.glob("*.mtx")):
        matrix = with_narrow_indices(spmv.read_matrix(path).tocsr())
        operator, x = spmv.optimize(matrix, TWO), np.ones(matrix.shape[1])
        times = race({"scipy": partial(matrix.__matmul__, x), "ours": partial(operator.__matmul__, x)})
        micros = [f"{min(taken) * 1e6:.1f}" for taken in times.values()]
        rows.append([path.stem, f"{matrix.nnz:,}", len(operator.layout.devices_used), *micros])
    return table(["matrix", "non-zeros", "devices used of 2", "SciPy µs", "ours µs"], rows)


def summary(results):
    def geometric_mean(key):
        return np.exp(np.mean(np.log([result[key] for result in results])))

    chosen = [abs(result["errors"]["chosen"]) for result in results]
    every = [abs(error) for result in results for error in result["errors"].values()]
    rows = [
        ["median prediction error, chosen layouts", "under 15%", f"{np.median(chosen):.1%}"],
        [f"the same over all {len(every)} layouts timed", "under 15%", f"{np.median(every):.1%}"],
        ["worst choice against the best format", "within +10%", f"{max(r['regret'] for r in results):+.1%}"],
        [
            "choices that use the quickest format",
            "",
            f"{sum(r['chose quickest'] for r in results)} of {len(results)}",
        ],
        ["speed-up over SciPy, geometric mean", "1.7×", f"{geometric_mean('speedup'):.2f}×"],
        ["the same from median times", "", f"{geometric_mean('typical speedup'):.2f}×"],
    ]
    return table(["measure", "target", "result"], rows)


def speed_table(results):
    header = ["matrix", "non-zeros", "SciPy ms", "ours ms", "speed-up", "on one device"]
    header += ["of memory bandwidth", "of a read of equal size", "set-up ms", "products to repay"]
    rows = [
        [
            name,
            f"{r['entries']:,}",
            f"{r['best']['scipy'] * 1e3:.2f}",
            f"{r['best']['chosen'] * 1e3:.2f}",
            f"{r['speedup']:.2f}×",
            f"{r['best']['scipy'] / r['best']['one']:.2f}×",
            f"{r['of memory']:.0%}",
            f"{r['of same size']:.0%}",
            f"{r['setup'] * 1e3:.0f}",
            r["repaid"],
        ]
        for name, r in results.items()
    ]
    return table(header, rows)


def format_table(results):
    def cell(result, name):
        if name not in result["best"]:
            return "refused"
        return f"{result['best'][name] * 1e3:.2f} ({result['errors'][name]:+.0%})"

    rows = [
        [name, r["formats"], *(cell(r, f) for f in ("chosen", *spmv.FORMATS)), f"{r['regret']:+.0%}"]
        for name, r in results.items()
    ]
    return table(["matrix", "choice", "chosen", *map(str.upper, spmv.FORMATS), "choice against best"], rows)


def prefetch_gain(matrix, name, plain):
    """The time of one format's kernel without prefetch hints, over its time with them."""
    arrays = *pack(Rows.of(matrix), name, 0), np.ones(matrix.shape[1]), np.empty(matrix.shape[0])
    variant = patch.dict(kernels.PRODUCTS, plain.PRODUCTS)
    ours, theirs = plain_numba.best_cpu_seconds(lambda: kernels.PRODUCTS[name](*arrays), variant, 15)
    return f"{theirs / ours:.2f}×"


def llvm_section(seed):
    rng, plain, rows = np.random.default_rng(seed), plain_numba.spmv_kernels(), []
    formats = ("csr", "coo")
    for label, make in MATRICES.items():
        matrix = with_narrow_indices(make(rng))
        rows.append([label, *(prefetch_gain(matrix, name, plain) for name in formats)])
    return (
        plain_numba.HEADING,
        "The speed-up from the hints of `spmv/prefetch.py`, over the same kernels without them. ELL and DIA "
        "have none. CPU time on one thread, best of 15. `--llvm-only` measures this section alone.",
        table(["matrix", *map(str.upper, formats)], rows),
    )


def main():
    parser = options(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--llvm-only", **plain_numba.OPTION)
    arguments = parser.parse_args()
    if arguments.llvm_only:
        plain_numba.replace_section("spmv", *llvm_section(arguments.seed))
        return
    for name in spmv.FORMATS:  # compile before the fit is timed
        spmv.optimize(sparse.eye_array(9), formats=[name]) @ np.ones(9)
    began = time.perf_counter()
    model = spmv.fit_device("cpu")
    fit_seconds = time.perf_counter() - began
    bandwidth, rng, results = read_bandwidth(2**29), np.random.default_rng(arguments.seed), {}
    for name, make in MATRICES.items():
        matrix = with_narrow_indices(make(rng))
        results[name] = compare(matrix, bandwidth) | {"entries": matrix.nnz}
    write_result(
        "spmv",
        "Sparse products on two CPU devices",
        f"The model of `{model.kind}` was fitted in this run, in {fit_seconds:.1f} s, on none of these "
        "matrices. Values are float64. A time is the least of 32 products unless stated. "
        f"The load average was {os.getloadavg()[0]:.1f}; other programs delay the second thread.",
        summary(list(results.values())),
        "## Speed",
        f"Two threads read 512 MiB at {bandwidth / 1e9:.1f} GB/s. A share counts the blocks, x and y once "
        "each, and passes 100% where the cache holds some of them. Set-up omits compiling and the fit.",
        speed_table(results),
        "## Formats and predictions",
        "Measured ms on two devices, with the prediction's error in brackets. A format is refused "
        "where its padding is past the limit. The same format under both headings shows the noise.",
        format_table(results),
        "## Small matrices",
        small_matrices(arguments.data / "suitesparse"),
        *llvm_section(arguments.seed),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAPLACER_CACHE"] = cache
        main()
