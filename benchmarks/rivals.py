"""Whether Placeto, GraphSAGE and P-GNN learn: each against its own untrained policy, at equal seconds."""

import numpy as np
from common import best_seconds, options, table, write_result

import laplacer as lp
from laplacer.cost import DataflowSimulator
from laplacer.placers import PLACERS
from laplacer.search.coarsen import coarsen

RIVALS = ("placeto", "graphsage", "pgnn")
MEMORY_SHARES = {"resnet50": 0.5, "inception_v3": None}  # of the one-device peak, on each device


def instance(name, share):
    graph, cluster = lp.load_graph(name), lp.load_cluster("4xV100-pcie")
    if share:
        alone = lp.Simulator(graph, cluster).peak_memory(np.zeros((1, graph.num_groups), int))[0, 0]
        cluster = cluster.with_memory(float(share * alone))
    return coarsen(graph, cluster, groups=100), cluster


def runs(graph, cluster, placer, seconds, seeds):
    budget = lp.Budget(seconds=seconds, threads=1)
    return [lp.place(graph, cluster, placer, budget, seed) for seed in range(seeds)]


def times(plans):
    return ", ".join(f"{plan.step_time * 1e3:.1f}" for plan in plans)


def learning_rows(name, seconds, seeds):
    graph, cluster = instance(name, MEMORY_SHARES[name])
    for rival in RIVALS:
        trained, untrained = (
            runs(graph, cluster, PLACERS[rival](learn=on), seconds, seeds) for on in (True, False)
        )
        ratio = sum(plan.step_time for plan in trained) / sum(plan.step_time for plan in untrained)
        episodes = round(np.mean([plan.details["episodes"] for plan in trained]))
        yield name, rival, times(trained), times(untrained), f"{1 - ratio:.1%}", episodes
    yield name, "random", "", times(runs(graph, cluster, "random", seconds, seeds)), "", ""


def dataflow_speed():
    sim = DataflowSimulator(lp.load_graph("nasnet"), lp.load_cluster("4xV100-pcie"))
    rows = np.random.default_rng(0).integers(4, size=(1, sim.graph.num_groups))
    return best_seconds(lambda: sim.step_times(rows), 50) / sim.graph.num_ops


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    rows = [row for name in MEMORY_SHARES for row in learning_rows(name, args.seconds, args.seeds)]
    write_result(
        "rivals",
        "The step-by-step rivals against their untrained policies",
        f"The best simulated step time of each seed, after {args.seconds:g} s on one thread. 4xV100-pcie, "
        "100 groups. For resnet50, each device holds half of what one alone would need.",
        table(["graph", "placer", "trained (ms)", "untrained (ms)", "lower by", "episodes trained"], rows),
        f"The dataflow model takes {dataflow_speed() * 1e9:.0f} ns per op on nasnet (one thread).",
    )
