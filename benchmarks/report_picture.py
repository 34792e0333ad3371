"""Draw the README's picture: a pipelined plan's timeline and memory."""

from pathlib import Path

from matplotlib.figure import Figure

import laplacer as lp
from laplacer.report import Report

if __name__ == "__main__":
    graph, cluster = lp.load_graph("resnet50"), lp.load_cluster("4xV100-pcie").with_memory("1.5 GiB")
    cluster = cluster.with_processes("per_device")  # one process could not issue so many small ops in time
    plan = lp.place(graph, cluster, "anneal", lp.Budget(evaluations=20_000), microbatches=8)
    report, figure = Report(plan, graph, cluster), Figure(figsize=(9, 4.6), layout="constrained")
    timeline, memory = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    report.plot_timeline(timeline).set_xlabel("")
    report.plot_memory(memory)
    figure.suptitle("A training step of ResNet-50 on four devices of 1.5 GiB, in 8 micro-batches")
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "plan.png", dpi=100)
    print(plan, report.bottleneck, sep="\n")
