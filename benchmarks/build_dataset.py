"""Build a version of the placement dataset: freeze graphs, draw clusters, and search for the best plans.

    python benchmarks/build_dataset.py --version 1 --work out/dataset

Every finished step is kept in --work, so the same command resumes. Budgets are evaluations, on one thread.
A version that exists is never replaced: op times are estimated anew here, so a new build is a new version.
"""

import argparse
import math
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

import laplacer as lp
from laplacer.datasets.problems import FORMAT, FORMAT_VERSION, folder_of
from laplacer.problem.files import read_json, to_json, write_atomic
from laplacer.sources import bundled_graphs
from laplacer.sources.architectures import ARCHITECTURES, trace_architecture
from laplacer.sources.generators import FAMILIES, generate_graph

TIMED_ON = "1xV100"
# They time no op. Left out, they would follow the library's V100, and the clusters' fingerprints with them.
RATES = {"flops": 15.7e12, "half_flops": 125e12, "memory_bandwidth": 900e9}
FAST = {"bandwidth": 50e9, "latency": 5e-6}
LINKS = {
    "fast": {"link": FAST},
    "pcie": {"link": {"bandwidth": 12e9, "latency": 1e-5}},
    "slow": {"link": {"bandwidth": 3e9, "latency": 2e-5}},
    "bus": {"link": {"bandwidth": 12e9, "latency": 1e-5, "shared": True}},
    "hosts": {"link": FAST, "network": {"bandwidth": 6e9, "latency": 2e-5}},
}
UNEQUAL_SPEEDS = (1, 0.5, 2, 1)
ROOM = 0.85  # if one device fits, the best plan takes at most this share of its time
DRAWS = 16  # of clusters for a graph; one that is nearly a chain may end with fewer problems
MOST_OPS = 5000  # with micro-batches

# Devices, links, whether the devices are unequal, the share of one device's peak memory, and micro-batches.
TEST = {
    "nasnet": [(2, "pcie", 0, 0, 1), (4, "fast", 0, 0, 1), (4, "pcie", 0, 0.36, 1), (8, "hosts", 1, 0, 1)],
    "pnasnet": [(2, "slow", 0, 0.6, 1), (4, "pcie", 0, 0, 1), (4, "bus", 1, 0.45, 1), (8, "fast", 0, 0, 1)],
    "nmt": [(2, "fast", 0, 0, 1), (4, "pcie", 0, 0, 1), (4, "slow", 1, 0, 1), (8, "hosts", 0, 0.3, 1)],
    "bert": [(2, "pcie", 0, 0, 4), (4, "fast", 1, 0.4, 1), (4, "slow", 0, 0.35, 4), (8, "hosts", 0, 0, 8)],
    "gpt2": [(3, "fast", 1, 0, 2), (4, "pcie", 1, 0.45, 1), (4, "bus", 0, 0, 4), (6, "pcie", 0, 0.35, 8)],
    "llama7b": [
        (2, "fast", 0, 0.6, 1),
        (4, "pcie", 0, 0.35, 4),
        (4, "fast", 1, 0.4, 1),
        (8, "hosts", 1, 0.25, 2),
    ],
}
# The nearest kin of the test graphs (searched_cells, recurrent and transformer) are in no split.
VALIDATION = ("randwire", "hrnet", "conformer", "wavenet")
TRAIN = (
    *("inception", "inception_resnet", "resnext", "densenet"),
    *("unet", "detector", "two_towers", "experts"),
)
TRAIN_BUNDLED = {"inception_v3": "inception", "resnet50": "resnext", "vgg16": "vgg"}  # with their families
TRACE_SEEDS = (100, 101)  # the shipped policy saw none of these traces

# Placer, evaluations for each op, seed, and whether it starts from the best plan so far.
SCREENING = ("anneal", 20, 100, False)
SEARCHES = {
    "test": [
        ("contiguous", 1, 100, False),
        ("lpca_gat", 300, 101, False),
        ("anneal", 200, 102, False),
        ("anneal", 300, 103, True),
    ],
    "validation": [("lpca_gat", 150, 101, False), ("anneal", 100, 102, True)],
    "train": [("lpca_gat", 100, 101, False)],
}
# An evaluation takes longer with tight memory or micro-batches, so such problems get fewer.
TIGHT_SHARE, PIPELINED_SHARE = 0.125, 0.4


def graphs():
    """Each graph's split, family, name and most problems."""
    yield from (("test", name, name, len(rows)) for name, rows in TEST.items())
    yield from (("validation", one, f"{one}-{seed}", 2) for one in VALIDATION for seed in TRACE_SEEDS)
    yield from (("train", one, f"{one}-{seed}", 3) for one in TRAIN for seed in TRACE_SEEDS)
    yield from (("train", family, name, 4) for name, family in TRAIN_BUNDLED.items())
    yield from (("train", one, f"{one}-{TRACE_SEEDS[0]}", 2) for one in FAMILIES)


def source_graph(name):
    if name in bundled_graphs():
        return lp.load_graph(name)
    family, seed = name.split("-")
    if family in ARCHITECTURES:
        return trace_architecture(family, int(seed))
    return generate_graph(family, Random(name).randint(60, 300), int(seed))


def frozen(graph, name):
    """With times as if measured, and without the op sizes and facts that estimates are made from."""
    seconds = lp.Simulator(graph, lp.load_cluster(TIMED_ON)).op_seconds[:, 0]
    kept = (
        *("op_names", "op_types", "modules", "group_of", "backward", "half", "flops", "bytes_moved"),
        *("state_bytes", "weight_bytes", "gradient_bytes", "batch_size"),
        *("tensor_producer", "tensor_bytes", "read_tensor", "read_op"),
    )
    return lp.Graph(name=name, seconds=seconds.round(9), **{key: getattr(graph, key) for key in kept})


@cache
def graph_of(work, name):
    if not (path := work / "graphs" / f"{name}.json.gz").exists():
        frozen(source_graph(name), name).save(path)
    return lp.load_graph(path)


def draw_setting(graph, random):
    count = random.choice([2, 3, 4, 4, 4, 6, 8, 8])
    links = random.choice([one for one in LINKS if one != "hosts" or count > 3])
    share = random.uniform(1.25, 1.9) / (count + 0.5) if random.random() < 0.35 else 0
    splits = [m for m in (2, 4, 8) if m * graph.num_ops <= MOST_OPS and (graph.batch_size or m) % m == 0]
    microbatches = random.choice(splits) if splits and random.random() < 0.15 else 1
    return count, links, random.random() < 0.3, share, microbatches


def make_problem(graph, count, links, is_unequal, share, microbatches):
    alone = lp.Simulator(graph, lp.Cluster([{"memory": "1 TB"}]))
    peak = alone.peak_memory(np.zeros((1, graph.num_groups), int))[0, 0]
    devices = [
        {
            "memory": math.ceil((share or 4) * peak / 2**20) * 2**20,
            "speed": UNEQUAL_SPEEDS[device % 4] if is_unequal else 1,
            "host": f"host{2 * device // count if links == 'hosts' else 0}",
            **RATES,
        }
        for device in range(count)
    ]
    traits = ["unequal"] * is_unequal + ["tight"] * bool(share) + [f"m{microbatches}"] * (microbatches > 1)
    name = "-".join([graph.name, f"{count}{links}", *traits])
    cluster = {"name": name, "devices": devices, **LINKS[links]}
    return {"name": name, "graph": graph.name, "microbatches": microbatches, "cluster": cluster}


def simulator_of(work, problem):
    cluster = lp.Cluster.from_dict(problem["cluster"])
    return lp.Simulator(graph_of(work, problem["graph"]), cluster, problem["microbatches"])


def best_path(work, problem):
    return work / "best" / problem["name"] / "plan.json"


def search(work, problem, placer, per_op, seed, is_warm):
    """The step time that this search reaches, or None. The best plan of all searches is kept."""
    log = work / "searches" / f"{problem['name']}.{placer}.{per_op}.{seed}.json"
    if not log.exists():
        model, best = simulator_of(work, problem), best_path(work, problem)
        share = TIGHT_SHARE if "-tight" in problem["name"] else 1
        share = min(share, PIPELINED_SHARE if problem["microbatches"] > 1 else 1)
        budget = lp.Budget(evaluations=math.ceil(share * per_op * model.graph.num_ops), threads=1)
        start = best.parent if is_warm else None
        try:
            plan = lp.place(model.graph, model.cluster, placer, budget, seed, warm_start=start)
        except lp.NoFitError:
            plan = None
        if plan and plan.interrupted:
            raise KeyboardInterrupt
        if plan and (not best.exists() or plan.step_time < lp.load_plan(best).step_time):
            model.graph.save(best.with_name("graph.json.gz"))
            replace(plan, curve=[]).save(best)
        write_atomic(log, to_json(plan and plan.step_time))
        print(problem["name"], placer, per_op, f"{plan.step_time:.6f} s" if plan else "no fit", flush=True)
    return read_json(log)


def has_room(work, problem):
    """Whether a plan fits, and placement matters: one device does not fit, or is much slower."""
    if (found := search(work, problem, *SCREENING)) is None:
        return False
    alone = search(work, problem, "single", 1, 0, False)
    return alone is None or found <= ROOM * alone


def choose_problems(work):
    for split, family, name, count in graphs():
        graph, random, chosen = graph_of(work, name), Random(name), {}
        settings = TEST.get(name) or [draw_setting(graph, random) for _ in range(DRAWS)]
        for setting in settings:
            problem = make_problem(graph, *setting)
            if len(chosen) < count and problem["name"] not in chosen:
                # A name leaves out the exact memory, so only its first draw counts.
                if not (path := work / "drawn" / f"{problem['name']}.json").exists():
                    write_atomic(path, to_json(problem))
                if has_room(work, problem := read_json(path)):
                    chosen[problem["name"]] = problem | {"split": split, "family": family}
        if name in TEST and len(chosen) < count:
            sys.exit(f"{name} leaves room for placement only in {list(chosen)}. Give it other clusters.")
        yield from chosen.values()


def publish(work, problems, folder):
    rows = []
    for problem in problems:
        model, found = simulator_of(work, problem), lp.load_plan(best_path(work, problem))
        assignment, order = found.resolve(model.graph)
        plan = model.plan(assignment, order)
        model.graph.save(folder / "graphs" / f"{problem['graph']}.json.gz")
        best = {"assignment": assignment, "order": order}
        write_atomic(folder / "plans" / f"{problem['name']}.json.gz", to_json(best, separators=(",", ":")))
        figures = {key: getattr(plan, key) for key in ("lower_bound", "single_device_time")}
        rows.append(problem | figures | {"best_step_time": plan.step_time, "found_by": found.placer})
    index = {"format": FORMAT, "version": FORMAT_VERSION, "problems": rows}
    write_atomic(folder / "problems.json.gz", to_json(index))  # last: with it, the version exists


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--version", type=int, required=True, help="the version to write")
    parser.add_argument("--work", type=Path, default=Path("out/dataset"), help="folder of finished steps")
    options = parser.parse_args()
    if ((folder := folder_of(options.version)) / "problems.json.gz").exists():
        sys.exit(f"version {options.version} exists, and is frozen. Give a higher --version.")
    problems = list(choose_problems(options.work))
    for problem in problems:
        for settings in SEARCHES[problem["split"]]:
            search(options.work, problem, *settings)
    publish(options.work, problems, folder)


if __name__ == "__main__":
    main()
