"""The max-load model on the dnn-partitioning workloads: expert splits, and annealing against known values."""

import json

from common import options, table, write_result

import laplacer as lp
from laplacer.cost import MaxLoad
from laplacer.sources.partitioning import read_split


def measure(path, known, experts, seconds):
    graph, cluster = lp.load_graph(path), lp.load_cluster(path)
    expert, agrees = "-", True
    if "expert_ms" in known:
        split = read_split(experts / f"{graph.name}_expert.json", graph, cluster)
        expert = f"{1e3 * MaxLoad(graph, cluster).plan(split).step_time:.6g}"
        agrees = float(expert) == known["expert_ms"]
    plan = lp.place(graph, cluster, "anneal", lp.Budget(seconds=seconds), cost_model="max_load")
    found = 1e3 * plan.step_time
    contiguous, best = (
        known["contiguous_optimum_ms"] or known["contiguous_linearized_ms"],
        known["best_known_ms"],
    )
    met = found <= contiguous * (1 + 1e-9) and found <= 1.01 * best
    times = [f"{ms:.3f}" for ms in (contiguous, best, found, 1e3 * plan.lower_bound)]
    ratios = [f"{found / contiguous:.4f}", f"{found / best:.4f}"]
    return [f"{path.parent.name}/{path.stem}", graph.num_ops, expert, *times, *ratios], agrees, met


def main():
    parser = options(__doc__)
    parser.add_argument("--seconds", type=float, default=20.0, help="budget for each workload")
    arguments = parser.parse_args()
    folder = arguments.data / "dnn-partitioning"
    reference = json.loads((arguments.data / "reference/max_load.json").read_text())
    results = [
        measure(folder / name, known, folder / "human-experts", arguments.seconds)
        for name, known in reference.items()
    ]
    rows, agreed, met = zip(*results, strict=True)
    header = ["workload", "ops", "expert", "contiguous", "best known", "`anneal`", "lower bound"]
    write_result(
        "max_load",
        "Annealing under the max-load model",
        f"Simulated milliseconds per sample; {arguments.seconds:g} s of search, seed 0. `contiguous` is the "
        "authors' dynamic program (its linearised variant where the exact one has no result). It and "
        "`best known` are read from the reference file.",
        table([*header, "÷ contiguous", "÷ best known"], rows),
        f"- Expert splits equal the reference to its six digits: {'all' if all(agreed) else 'NOT ALL'}.\n"
        f"- No worse than contiguous, and within 1% of the best known: {sum(met)} of {len(met)}.",
    )


if __name__ == "__main__":
    main()
