"""lpca_gat, its policy alone and HEFT against five plans from long annealing, on measured profiles."""

from pathlib import Path

from common import best_seconds, checked_seconds, equal_devices, options, profile_path, table, write_result

import laplacer as lp
from laplacer.placers import LpcaGat

# Profile, GiB per device, the yardstick in ms, and the CPU seconds that a plain annealer spent on it.
YARDSTICKS = [
    ("inception_v3", 1024, 511.8, 8),
    ("nasnetalarge", 1024, 231.7, 175),
    ("resnet50", 6, 509.7, 39),
    ("inception_v3", 5, 632.0, 75),
    ("nasnetalarge", 3, 235.4, 149),
]


class Problem:
    def __init__(self, args, name, gib):
        self.checker, self.path, self.gib = args.checker, profile_path(args.data, name), gib
        self.graph, self.cluster = lp.load_graph(self.path), equal_devices(4, gib * 2**30)
        self.label = [name, "ample" if gib == 1024 else f"{gib} GiB"]

    def solve(self, placer, seed=0, **budget):
        """The checker's step time in ms, and the plan."""
        plan = lp.place(self.graph, self.cluster, placer, lp.Budget(**budget), seed)
        return 1e3 * checked_seconds(self.checker, self.path, plan, self.gib), plan


def listed(values):
    return ", ".join(f"{value:.1f}" for value in values)


def search_rows(args):
    for name, gib, yardstick, cpu_seconds in YARDSTICKS:
        problem = Problem(args, name, gib)
        short, plan = problem.solve("lpca_gat", seconds=args.seconds / 2)
        full = [problem.solve("lpca_gat", seed, seconds=args.seconds)[0] for seed in range(args.seeds)]
        passed = next((f"{p.seconds:.1f}" for p in plan.curve if 1e3 * p.step_time <= yardstick), "never")
        known = [
            f"{1e3 * plan.lower_bound:.1f}",
            f"{min(problem.solve(name)[0] for name in ('heft', 'heft_contention')):.1f}",
            f"{yardstick} ({cpu_seconds} s)",
        ]
        yield [
            *problem.label,
            *known,
            f"{short:.1f}",
            passed,
            listed(full),
            f"{max(short, *full) / yardstick - 1:+.1%}",
        ]


def policy_rows(args):
    untrained = LpcaGat(refine=False, pretrained=False, learn=False)
    for name, gib, *_ in YARDSTICKS[:2]:
        problem, ours, control, counts = Problem(args, name, gib), [], [], []
        for seed in range(args.seeds):
            step_time, plan = problem.solve(LpcaGat(refine=False), seed, seconds=args.seconds)
            ours.append(step_time)
            control.append(problem.solve(untrained, seed, evaluations=plan.evaluations)[0])
            counts.append(plan.evaluations)
        least = min(1 - mine / theirs for mine, theirs in zip(ours, control, strict=True))
        heft = best_seconds(lambda problem=problem: lp.place(problem.graph, problem.cluster, "heft"))
        size = f"{problem.graph.num_ops:,}"
        yield [
            name,
            size,
            listed(ours),
            listed(control),
            f"{least:.1%}",
            f"{min(counts):,} to {max(counts):,}",
            f"{1e3 * heft:.1f}",
        ]


def main():
    parser = options(__doc__)
    parser.add_argument("--checker", type=Path, required=True, help="an independent checker's Python file")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    short, full = f"{args.seconds / 2:g} s", f"{args.seconds:g} s"
    header = ["profile", "memory", "bound", "better HEFT", "yardstick (its CPU time)", f"lpca_gat, {short}"]
    header += ["passed it after (s)", f"lpca_gat, {full}", "worst against yardstick"]
    policy = [
        "profile",
        "ops",
        f"trained, {full}",
        "untrained",
        "least gain",
        "evaluations",
        "heft's wall time (ms)",
    ]
    write_result(
        "yardsticks",
        "Yardsticks",
        "PipeDream's profiles on 4 devices with 12 GB/s and 10 us links. Step times are simulated, in ms, "
        "and are those of the independent checker, which accepted every plan. A yardstick is the result of "
        "a long run of a plain annealer that re-simulates the whole plan for each move. Lists are seeds 0 "
        f"to {args.seeds - 1}; the shorter run is seed 0. The shipped policy saw no profile, but did see "
        "traced ResNet-50 and Inception-V3.",
        table(header, list(search_rows(args))),
        "## The policy alone",
        "`refine=false` with ample memory. The untrained policy samples as many plans as the trained one.",
        table(policy, list(policy_rows(args))),
    )


if __name__ == "__main__":
    main()
