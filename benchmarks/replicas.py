"""Replicas: `auto` compares plans, `scale` times a search on 64 devices, `reduce` compares trees."""

import math
import time
from pathlib import Path

import numpy as np
from common import options, table, write_result

import laplacer as lp
from laplacer.experiments.markup import to_markdown
from laplacer.experiments.reduce_report import make_tables
from laplacer.experiments.reduce_trees import ReduceExperiment, simulate
from laplacer.problem.files import validate
from laplacer.problem.yaml_files import read_yaml
from laplacer.sources import bundled_graphs

REDUCE = Path(__file__).parents[1] / "configs/experiment/reduce.yaml"


def milliseconds(seconds):
    return f"{seconds * 1e3:.2f}"


def shape(plan):
    rows = plan.replica_devices or [range(plan.num_devices)]
    return f"{len(rows)} x {len(rows[0])} x {plan.microbatches}"


def warm_up(placer):
    """Imports and compilation are no part of a budget."""
    lp.place(
        lp.load_graph("vgg16"),
        lp.load_cluster("two-host"),
        placer,
        lp.Budget(evaluations=2000),
        replicas="auto",
    )


def auto(args):
    cluster, rows, losses = lp.load_cluster("two-host"), [], 0
    budget = lp.Budget(evaluations=args.evaluations) if args.evaluations else lp.Budget(seconds=args.seconds)
    warm_up(args.placer)
    for name in args.graphs or bundled_graphs():
        graph = lp.load_graph(name)
        ways = ({"replicas": 8}, {"microbatches": 1}, {"microbatches": "auto"}, {"replicas": "auto"})
        seeds = range(args.seeds)
        plans = [[lp.place(graph, cluster, args.placer, budget, s, **keys) for s in seeds] for keys in ways]
        times = np.array([[plan.step_time for plan in way] for way in plans])
        *pure, chosen = np.median(times, axis=1)
        ratio, spread = chosen / min(pure), np.ptp(times[np.argmin(pure)]) / min(pure)
        losses += ratio > 1
        shapes = ", ".join(dict.fromkeys(map(shape, plans[-1])))
        rows.append([name, *map(milliseconds, (*pure, chosen)), shapes, f"{ratio:.3f}", f"{spread:.1%}"])
        print(rows[-1], flush=True)
    header = [
        "graph",
        "replicas=8",
        "placement",
        "pipelined placement",
        "replicas=auto",
        "its shape",
        "ratio",
        "spread",
    ]
    spent = f"{args.evaluations:,} evaluations" if args.evaluations else f"{args.seconds:g} s"
    write_result(
        "replicas",
        "replicas=auto against data parallelism and placement",
        f"Simulated step times in ms on `two-host`, with placer `{args.placer}`, {spent} for each plan "
        f"and medians of {args.seeds} seeds. Pipelined placement is `microbatches=auto`. The ratio is "
        "`replicas=auto` over the best of the other three, and the spread is that one's range over seeds. "
        "A shape is replicas x devices in each x micro-batches.",
        table(header, rows),
        f"`replicas=auto` is slower than one of the others on {losses} of {len(rows)} graphs.",
    )


def scale(args):
    cluster, rows = lp.load_cluster("64xA100", network="12 GB/s"), []
    warm_up(args.placer)
    for name in args.graphs or bundled_graphs():
        graph, began = lp.load_graph(name), time.perf_counter()
        plan = lp.place(graph, cluster, args.placer, lp.Budget(seconds=args.seconds), replicas="auto")
        seconds, probes = time.perf_counter() - began, len(plan.details["replica_probes"])
        times = plan.step_time, plan.details["best_by_kind"].get("data_parallel", math.inf)
        rows.append([name, f"{seconds:.1f}", probes, shape(plan), *map(milliseconds, times)])
        print(rows[-1], flush=True)
    header = ["graph", "wall seconds", "shapes probed", "chosen", "simulated ms", "best data parallelism, ms"]
    write_result(
        "replicas_scale",
        "replicas=auto on 64 devices",
        f"Eight hosts of the `8xA100-nvlink` preset on the network of `two-host`; placer "
        f"`{args.placer}` and a budget of {args.seconds:g} s. "
        "A shape is replicas x devices in each x micro-batches.",
        table(header, rows),
    )


def reduce(_):
    experiment = validate(ReduceExperiment, read_yaml(REDUCE))
    tables = make_tables(experiment, list(simulate(experiment)))
    origin = "These are the tables of `laplacer bench experiment=reduce`. No figure depends on the machine."
    write_result("reduce", "Reduce trees against the binomial tree", origin, *map(to_markdown, tables))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (auto, scale, reduce)}
    parser = options(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--placer", default="lpca_gat")
    parser.add_argument("--seconds", type=float, default=20.0)
    parser.add_argument("--evaluations", type=int, help="in place of seconds, for plans that repeat exactly")
    parser.add_argument("--seeds", type=int, default=3, help="for `auto`")
    parser.add_argument("--graphs", nargs="+")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
