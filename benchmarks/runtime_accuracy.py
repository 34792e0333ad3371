"""Predicted against measured step time, with two CPU cores as two devices."""

import copy
import ctypes
import statistics
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from common import RESULTS, options, table, write_result
from scipy.stats import spearmanr
from torch import nn

import laplacer as lp
from laplacer.runtime import measure_link, profile

CORES = ["cpu:0", "cpu:1"]


class Stage(nn.Module):
    """Four towers of unequal depth, joined as in an Inception block."""

    def __init__(self, width):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())))
            for depth in (1, 2, 3, 4)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(sum((tower(x) for tower in self.towers), x))


class Branchy(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stages = nn.Sequential(Stage(width), Stage(width))

    def forward(self, x, target):
        return nn.functional.mse_loss(self.stages(x), target)


def varied_plans(graph, cluster):
    """Twenty plans by a fixed recipe, none chosen by its measured time."""
    rng, simulator = np.random.default_rng(0), lp.Simulator(graph, cluster)
    budget = lp.Budget(evaluations=2000)
    plans = [
        (name, lp.place(graph, cluster, name, budget)) for name in ("single", "heft", "anneal", "lpca_gat")
    ]
    assignment, order = plans[-1][1].resolve(graph)
    for share in np.linspace(0.03, 0.5, 8):
        moved = assignment ^ (rng.random(graph.num_groups) < share)
        plans.append(("lpca_gat, groups moved at random", simulator.plan(moved, order)))
    first_ops = np.unique(graph.group_of, return_index=True)[1]
    towers = np.unique([".".join(graph.modules[op].split(".")[:4]) for op in first_ops], return_inverse=True)[
        1
    ]
    for _ in range(4):
        plans.append(("random towers", simulator.plan(rng.integers(2, size=towers.max() + 1)[towers], order)))
        plans.append(("random groups, program order", simulator.plan(rng.integers(2, size=graph.num_groups))))
    return plans


def median_seconds(steps, rounds):
    """Every round runs every step once, so that a slow spell of the machine touches all alike."""
    seconds = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return np.array([statistics.median(times[1:]) for times in seconds])


def scatter(labels, predicted, measured, one_core):
    figure, axes = plt.subplots(figsize=(5.5, 5), layout="constrained")
    for label, marker in zip(dict.fromkeys(labels), "sD^*ovP", strict=True):
        own = np.array(labels) == label
        axes.scatter(predicted[own] * 1e3, measured[own] * 1e3, marker=marker, label=label, zorder=3)
    limits = 900 * min(*predicted, *measured), 1100 * max(*predicted, *measured)
    axes.plot(limits, limits, color="grey", linewidth=1)
    axes.axhline(one_core * 1e3, color="grey", linestyle=":", label="plain PyTorch, one core")
    axes.set(xlim=limits, ylim=limits, xlabel="simulated step time (ms)", ylabel="measured step time (ms)")
    axes.legend(loc="lower right", fontsize=8)
    figure.savefig(RESULTS / "runtime_accuracy.png", dpi=110)


def keep_freed_memory():
    """Make glibc cache memory as CUDA's allocator does. Else each step faults its activations in."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    for parameter, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**25), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(parameter, value)


def main():
    parser = options(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--width", type=int, default=712)
    parser.add_argument("--plain-malloc", action="store_true", help="let glibc return freed memory")
    settings = parser.parse_args()
    if not settings.plain_malloc:
        keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, args = Branchy(settings.width), tuple(torch.randn(2, 512, settings.width))
    graph, link = profile(model, args, training=True, device=CORES, repeats=21), measure_link(*CORES)
    cluster = lp.Cluster([{"count": 2, "memory": "8 GiB"}], link)
    labels, plans = zip(*varied_plans(graph, cluster), strict=True)
    placed = [lp.apply(copy.deepcopy(model), plan, CORES) for plan in plans]
    steps = [lambda: model(*args).backward(), *(lambda one=one: one.step(*args) for one in placed)]
    seconds = median_seconds(steps, settings.rounds)
    one_core, measured, predicted = seconds[0], seconds[1:], np.array([plan.step_time for plan in plans])
    errors, best = predicted / measured - 1, predicted.argmin()
    speedup = min(one_core, measured[labels.index("single")]) / measured[best]
    scatter(labels, predicted, measured, one_core)
    summary = [
        ["median error of the prediction", f"{np.median(abs(errors)):.1%}", "under 15%"],
        ["rank correlation (Spearman)", f"{spearmanr(predicted, measured).statistic:.3f}", "over 0.9"],
        ["best simulated plan against one core, measured", f"{speedup:.2f}×", "1.3×"],
    ]
    rows = [
        [label, f"{guess * 1e3:.1f}", f"{real * 1e3:.1f}", f"{error:+.1%}"]
        for label, guess, real, error in zip(labels, predicted, measured, errors, strict=True)
    ]
    write_result(
        "runtime_accuracy",
        "Simulated against measured step time",
        f"A training step of two stages of four towers ({graph.num_ops} ops, batch 512, width "
        f"{settings.width}), profiled on both cores at once. Each device is a thread. Copies were "
        f"measured at {link['latency'] * 1e6:.0f} µs and {link['bandwidth'] / 1e9:.1f} GB/s. A measured "
        f"time is the median of {settings.rounds} steps. Plain PyTorch on one core takes "
        f"{one_core * 1e3:.1f} ms. The speed-up is against the faster of that and the `single` plan."
        + " glibc was told to keep freed memory, as a caching allocator does."
        * (not settings.plain_malloc),
        table(["", "result", "target"], summary),
        "![Simulated against measured step time](runtime_accuracy.png)",
        table(["plan", "simulated (ms)", "measured (ms)", "error"], rows),
    )


if __name__ == "__main__":
    main()
