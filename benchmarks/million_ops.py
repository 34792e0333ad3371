"""A million ops on 1,024 devices that are short of memory: time and peak memory, by both ways in."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import equal_devices, table, write_result

import laplacer as lp

# With each, the memory of all devices over what one device would need. Copies between devices need the rest.
SHAPES = {
    "deep": (1.2, "a residual chain, in which every tenth layer also reads the first"),
    "wide": (1.5, "rows of 2,000 layers, each reading two near it in the row before"),
    "tangled": (2.0, "each layer reads two of the 5,000 before it, at random"),
}
PLACE = """
import sys, time
import laplacer as lp
graph, cluster = lp.load_graph(sys.argv[1]), lp.load_cluster(sys.argv[2])
began = time.perf_counter()
plan = lp.place(graph, cluster)
print(time.perf_counter() - began)
plan.save(sys.argv[3])
"""


def wiring(shape, layers, rng):
    """The layer that sends, and the one that reads, for each edge."""
    layer = np.arange(layers)
    if shape == "deep":
        sources = [layer - 1, np.where(layer % 3, -1, layer - 3), np.where(layer % 10, -1, 0)]
    elif shape == "wide":
        sources = [layer - 2000, (layer // 2000 - 1) * 2000 + (layer + rng.integers(1, 8, layers)) % 2000]
    else:
        sources = [layer - rng.integers(1, 5000, layers) for _ in range(2)]
    edges = np.unique(np.stack([np.concatenate(sources), np.tile(layer, len(sources))]), axis=1)
    return edges[:, (edges[0] >= 0) & (edges[0] < edges[1])]


def training_graph(shape, ops):
    """As `generate_graph` makes one, but from arrays, which is twenty times as quick."""
    rng, layers = np.random.default_rng(0), ops // 2
    (source, reader), layer = wiring(shape, layers, rng), np.arange(layers)
    backward = 2 * layers - 1 - layer
    seconds, size, weights = (scale * rng.lognormal(0, 0.7, layers) for scale in (1e-3, 1e7, 1e6))
    needs = source > 0  # layer 0 is an input, and gets no gradient
    return lp.Graph(
        name=shape,
        op_names=(*(f"f{one}" for one in range(layers)), *(f"b{one}" for one in reversed(range(layers)))),
        seconds=np.r_[seconds, 2 * seconds[::-1]],
        group_of=np.r_[layer, layer[::-1]],
        backward=np.arange(2 * layers) >= layers,
        state_bytes=np.r_[4 * weights.round(), np.zeros(layers)],
        tensor_producer=np.r_[layer, backward[reader[needs]]],
        tensor_bytes=np.r_[size, size[source[needs]]].round(),
        read_tensor=np.r_[source, source, layer, layers + np.arange(needs.sum())],
        read_op=np.r_[reader, backward[reader], backward, backward[source[needs]]],
    )


def tight_cluster(graph, devices):
    alone = lp.Simulator(graph, equal_devices(1, 2**30)).peak_memory(np.zeros((1, graph.num_groups), int))
    return equal_devices(devices, round(SHAPES[graph.name][0] * alone[0, 0] / devices))


def run(*arguments):
    """What a new interpreter prints, its wall time, and its peak memory in GB."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as child:
        printed, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return printed, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def compile_kernels(devices, folder):
    run(__file__, "--ops", 200 * devices, "--devices", devices, "--shapes", "deep", "--write", folder)
    keys = f"graph={folder / 'graph.json'}", f"cluster={folder / 'cluster.yaml'}", f"out={folder / 'small'}"
    run("-m", "laplacer", "place", *keys, "budget.seconds=4")


def measure(shape, ops, devices, folder):
    graph_file, cluster_file, out = folder / "graph.json", folder / "cluster.yaml", folder / shape
    run(__file__, "--ops", ops, "--devices", devices, "--shapes", shape, "--write", folder)
    printed, _, peak = run("-c", PLACE, graph_file, cluster_file, folder / "plan.json")
    yield shape, "`lp.place`", float(printed), peak, folder / "plan.json"
    keys = f"graph={graph_file}", f"cluster={cluster_file}", f"out={out}"
    _, seconds, peak = run("-m", "laplacer", "place", *keys)
    assert (out / "report.html").exists()
    yield shape, "`laplacer place`", seconds, peak, out / "plan.json"


def row(shape, way, seconds, peak, plan_file):
    plan = json.loads(plan_file.read_text())
    used, fullest = np.count_nonzero(plan["peak_memory"]), max(plan["peak_memory"]) / plan["device_memory"][0]
    figures = f"{plan['step_time']:.1f} s", f"{plan['lower_bound']:.1f} s", f"{used:,}", f"{fullest:.0%}"
    return shape, way, f"{seconds:.0f} s", f"{peak:.1f} GB", *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=1_000_000)
    parser.add_argument("--devices", type=int, default=1024)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--write", type=Path, help="only save the first shape's graph and cluster there")
    args = parser.parse_args()
    if args.write:  # in a process of its own, since a child's peak memory starts from its parent's
        graph = training_graph(args.shapes[0], args.ops)
        graph.save(args.write / "graph.json")
        tight_cluster(graph, args.devices).save(args.write / "cluster.yaml")
        return
    with tempfile.TemporaryDirectory() as name:
        compile_kernels(args.devices, folder := Path(name))
        rows = [row(*one) for shape in args.shapes for one in measure(shape, args.ops, args.devices, folder)]
    write_result(
        "million_ops",
        "A million ops",
        f"Training graphs of {args.ops:,} ops on {args.devices:,} devices, with the default placer and its "
        "default budget of 20 s. The kernels are compiled already. "
        "The time of `lp.place` is that of the call. That of `laplacer place` is the whole command's, which "
        "reads the graph, and writes it, the plan and the report. Memory is the peak of the whole process.",
        "\n".join(
            f"- `{name}`: {SHAPES[name][1]}. The devices have {SHAPES[name][0]:g} times the memory that one "
            "device would need."
            for name in args.shapes
        ),
        table(["shape", "by", "time", "memory", "step time", "lower bound", "devices used", "fullest"], rows),
    )


if __name__ == "__main__":
    main()
