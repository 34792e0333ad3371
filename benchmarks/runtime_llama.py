"""Llama-7B inference in fp16 on cards of 8, 8, 4 and 2 GiB, against accelerate's own device maps."""

import logging

import numpy as np
from accelerate.utils import get_balanced_memory, infer_auto_device_map
from common import options, table, write_result

import laplacer as lp
from laplacer.sources.bundle import bundled_example
from laplacer.sources.options import Options

GIB = 2**30
CARDS = [8, 8, 4, 2]
CLUSTER = lp.Cluster(
    [{"kind": "V100", "memory": size * GIB} for size in CARDS], {"bandwidth": "12 GB/s", "latency": "10 us"}
)


def accelerate_maps():
    logging.getLogger("accelerate").setLevel(logging.ERROR)  # it warns that the cards are not here
    model = bundled_example("llama7b", Options()).model
    whole = {"no_split_module_classes": list(model._no_split_modules)}
    memory = {card: size * GIB for card, size in enumerate(CARDS)}
    limits = {"auto": get_balanced_memory(model, dict(memory), **whole), "sequential": memory}
    return {name: infer_auto_device_map(model, limit, **whole) for name, limit in limits.items()}


def assignment_of(graph, device_map):
    """An op outside the mapped modules runs where its first input is, as under accelerate's hooks."""
    producers, readers = graph.edges
    device = np.zeros(graph.num_ops, int)
    for op in graph.order:
        mapped = [d for module, d in device_map.items() if f"{graph.modules[op]}.".startswith(f"{module}.")]
        device[op] = [*mapped, *device[producers[readers == op]], 0][0]
    return device[np.unique(graph.group_of, return_index=True)[1]]


def figures(seconds, peaks):
    fits = "yes" if (np.array(peaks) <= CLUSTER.memory).all() else "**no**"
    return [fits, f"{seconds * 1e3:.0f}", ", ".join(f"{peak / GIB:.2f}" for peak in peaks)]


def accelerate_row(graph, device_map):
    if offloaded := [module for module, device in device_map.items() if isinstance(device, str)]:
        return [f"**no**: offloads {len(offloaded)} modules", "", ""]
    simulator, assignment = lp.Simulator(graph, CLUSTER), assignment_of(graph, device_map)[None]
    return figures(simulator.step_times(assignment)[0], simulator.peak_memory(assignment)[0])


def own_row(graph, seconds, microbatches):
    try:
        plan = lp.place(graph, CLUSTER, budget=lp.Budget(seconds=seconds), microbatches=microbatches)
    except lp.NoFitError as error:
        return ["refused: none can exist" if error.proved else "refused: none found", "", "", ""]
    ops = np.bincount(plan.devices[plan.microbatch == 0], minlength=len(CARDS))
    return [*figures(plan.step_time, plan.peak_memory), ", ".join(map(str, ops))]


def main():
    parser = options(__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="budget of each search")
    seconds, maps, rows = parser.parse_args().seconds, accelerate_maps(), []
    for batch in (8, 16, 32, 256):
        graph = lp.load_graph("llama7b", batch_size=batch)
        rows.append([batch, "lpca_gat", *own_row(graph, seconds, 1)])
        if batch == 8:
            rows.append([batch, "lpca_gat, 4 micro-batches", *own_row(graph, seconds, 4)])
        rows += [
            [batch, f"accelerate, {name}", *accelerate_row(graph, one), ""] for name, one in maps.items()
        ]
    write_result(
        "runtime_llama",
        "Llama-7B on cards of 8, 8, 4 and 2 GiB",
        f"One forward pass in fp16 over 1,024 tokens a sample, on V100s at 12 GB/s, with {seconds:g} s of "
        "search. **All times and peaks are simulated**, by one simulator; accelerate's maps run in program "
        "order. Peaks count weights and activations, but no key-value cache and no CUDA context.",
        table(["batch", "method", "fits", "step (ms)", "peak per card (GiB)", "ops per card"], rows),
    )


if __name__ == "__main__":
    main()
