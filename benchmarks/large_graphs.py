"""Time and memory from 10,000 to 100,000 ops on 16 devices that are short of memory."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from common import equal_devices, table, write_result

import laplacer as lp
from laplacer.sources.generators import generate_graph

DEVICES, FAMILY, SEED = 16, "layered", 3


def measure(ops, seconds):
    """Runs in a process of its own, so that its peak memory is this size's alone."""
    lp.place(generate_graph(FAMILY, 50), equal_devices(DEVICES, 2**29), budget=lp.Budget(evaluations=2000))
    loaded = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    layers = range(ops // 2, ops, 20)  # two ops a layer, unless the draw gives weight gradients their own
    graph = next(g for count in layers if (g := generate_graph(FAMILY, count, SEED)).num_ops < 1.05 * ops)
    simulator = lp.Simulator(graph, equal_devices(1, 2**30))
    alone = simulator.peak_memory(np.zeros((1, graph.num_groups), int))[0, 0]
    cluster, results = equal_devices(DEVICES, 2 * alone / DEVICES), {}
    for placer in ("heft", "heft_contention", "pretrained", "lpca_gat"):
        began = time.perf_counter()
        plan = lp.place(graph, cluster, placer, lp.Budget(seconds=seconds))
        results[placer] = plan.step_time, time.perf_counter() - began
    return graph.num_ops, results, loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="lpca_gat's budget at 100,000 ops")
    seconds, rows, costs = parser.parse_args().seconds, [], []
    for share in (0.1, 1):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            ops, results, loaded, peak = process.submit(
                measure, int(100_000 * share), seconds * share
            ).result()
        cells = [f"{step:.3f} s in {wall:.2f} s" for step, wall in results.values()]
        rows.append([f"{ops:,}", *cells, f"{peak / 1e9:.2f} GB", f"{(peak - loaded) / 1e6:.0f} MB"])
        costs.append([*(wall for _, wall in results.values()), peak, max(peak - loaded, 1)])
    rows.append(["ratio", *(f"{ratio:.1f}x" for ratio in np.divide(costs[1], costs[0]))])
    write_result(
        "large_graphs",
        "Large graphs",
        f"Generated `{FAMILY}` training graphs on {DEVICES} devices, each with an eighth of the memory "
        "that one device would need. A cell is the simulated step time of a plan that fits, and the wall "
        "time of the whole `lp.place` call. `lpca_gat`'s budget grows with the graph; the others need none.",
        table(
            [
                "ops",
                "heft",
                "heft_contention",
                "pretrained",
                "lpca_gat",
                "peak memory",
                "beyond the libraries",
            ],
            rows,
        ),
    )


if __name__ == "__main__":
    main()
