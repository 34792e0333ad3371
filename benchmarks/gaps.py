"""Each placer's gap to the best lower bound, on the bundled models and the measured profiles."""

import math
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from common import options, table, write_result

import laplacer as lp
from laplacer.placers import PLACERS
from laplacer.sources import bundled_graphs

# Profiles hold measured times, so their devices have no kind. Llama-7B needs larger devices.
FOUR_ROOMY = {
    "devices": [{"count": 4, "memory": "1 TiB"}],
    "link": {"bandwidth": "12 GB/s", "latency": "10 us"},
}
PRESET, LARGE_PRESETS = "4xV100-pcie", {"llama7b": "4xH100-pcie"}


@cache
def problem(source):
    if source in bundled_graphs():
        return lp.load_graph(source), lp.load_cluster(LARGE_PRESETS.get(source, PRESET))
    return lp.load_graph(source), lp.Cluster(**FOUR_ROOMY, name="4 roomy")


def run(job):
    """The step time, or else a word for why there is none, and the bound proved."""
    source, placer, seconds = job
    try:
        plan = lp.place(*problem(source), placer, lp.Budget(seconds=seconds, threads=1))
    except lp.NoFitError:
        return "no fit", 0.0
    except lp.LaplacerError as error:
        print(f"{placer} on {source}: {error}")
        return "refused", 0.0
    return plan.step_time, plan.lower_bound


def main():
    parser = options(__doc__)
    parser.add_argument("--seconds", type=float, default=2.5, help="budget of each placer on each graph")
    parser.add_argument(
        "--bound-seconds", type=float, default=10.0, help="budget of the run that seeks a bound"
    )
    parser.add_argument("--placers", nargs="+", default=sorted(PLACERS), choices=sorted(PLACERS))
    parser.add_argument(
        "--graphs", nargs="+", help="bundled names or files; by default all, and the profiles"
    )
    arguments = parser.parse_args()
    profiles = sorted(map(str, (arguments.data / "pipedream").glob("**/graph.txt")))
    sources, placers = arguments.graphs or [*bundled_graphs(), *profiles], arguments.placers
    runs = [("exact", arguments.bound_seconds), *((placer, arguments.seconds) for placer in placers)]
    jobs = [(source, *settings) for source in sources for settings in runs]
    os.environ["OMP_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = dict(zip(jobs, pool.map(run, jobs), strict=True))
    rows = []
    for source in sources:
        graph, cluster = problem(source)
        times, bounds = zip(*(results[source, *settings] for settings in runs), strict=True)
        cheap = lp.Simulator(graph, cluster).lower_bound()
        bound, found = max(cheap, *bounds), [time for time in times if not isinstance(time, str)]
        assert bound <= min(found, default=math.inf) * (1 + 1e-9), f"a plan for {source} beats the bound"
        gaps = [time if isinstance(time, str) else f"{max(0, time / bound - 1):.1%}" for time in times[1:]]
        rows.append(
            [graph.name, cluster.name, graph.num_ops, f"{1e3 * cheap:.1f}", f"{1e3 * bound:.1f}", *gaps]
        )
    write_result(
        "gaps",
        "Gaps to the best lower bound",
        f"Simulated step time ÷ best bound − 1, stream model, no micro-batches. Each placer had "
        f"{arguments.seconds:g} s on one thread, seed 0. The best bound includes a run of `exact` for "
        f"{arguments.bound_seconds:g} s. `4 roomy` is four devices of 1 TiB, joined at 12 GB/s and 10 µs; "
        "its rows are PipeDream's measured profiles.",
        table(
            ["graph", "cluster", "ops", "cheap bound, ms", "best bound, ms", *(f"`{p}`" for p in placers)],
            rows,
        ),
    )


if __name__ == "__main__":
    main()
