"""The simulator against a plain Python one, and the policy without a search."""

from pathlib import Path

import numba
import numpy as np
from common import best_seconds, equal_devices, load_checker, options, profile_path, table, write_result

import laplacer as lp


def simulator_rows(checker, path):
    graph = lp.load_graph(path)
    sim = lp.Simulator(graph, equal_devices(4, 2**40))
    assignments = np.random.default_rng(0).integers(4, size=(4096, graph.num_groups))
    theirs, ops = (
        checker.read_profile(path),
        [(graph.op_names[op], assignments[0, graph.group_of[op]].item()) for op in sim.order],
    )
    np.testing.assert_allclose(sim.step_times(assignments)[0], checker.step_time(theirs, ops, 12e9, 1e-5))
    plain, ours = best_seconds(lambda: checker.step_time(theirs, ops, 12e9, 1e-5), 10), []
    for threads in (1, 2):
        numba.set_num_threads(threads)
        ours.append(best_seconds(lambda: sim.step_times(assignments), 10) / len(assignments))
    one_pass = best_seconds(lambda: lp.place(graph, sim.cluster, "pretrained"))
    return [
        ["the checker's `step_time`, per plan", f"{1e3 * plain:.1f} ms", ""],
        ["`step_times` on one thread, per plan", f"{1e6 * ours[0]:.1f} us", f"{plain / ours[0]:.0f}x faster"],
        [
            "`step_times` on two threads, per plan",
            f"{1e6 * ours[1]:.1f} us",
            f"{ours[0] / ours[1]:.2f}x one thread",
        ],
        ["`lp.place` with `pretrained`, once loaded", f"{1e3 * one_pass:.0f} ms", ""],
    ]


def main():
    parser = options(__doc__)
    parser.add_argument("--checker", type=Path, required=True, help="an independent checker's Python file")
    args = parser.parse_args()
    write_result(
        "speed",
        "Speed",
        "NASNet-large's profile (2,501 ops) on 4 devices, with a batch of 4,096 random assignments. "
        "Best of several runs.",
        table(
            ["what", "wall time", "ratio"],
            simulator_rows(load_checker(args.checker), profile_path(args.data, "nasnetalarge")),
        ),
    )


if __name__ == "__main__":
    main()
