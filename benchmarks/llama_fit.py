"""Llama-7B inference in fp16 on cards of 8, 8, 4 and 2 GiB: our plans against accelerate's own device map."""

import numpy as np
from accelerate import infer_auto_device_map
from accelerate.utils import get_balanced_memory
from common import options, table, write_result

import laplacer as lp
from laplacer.sources.graphs import load_example
from laplacer.sources.options import Options

GIB = 2**30
CARDS = (8, 8, 4, 2)


def accelerate_maps(model):
    """What `device_map="auto"` and `"sequential"` compute from the weights alone."""
    memory, whole = {card: size * GIB for card, size in enumerate(CARDS)}, list(model._no_split_modules)
    limits = {"auto": get_balanced_memory(model, dict(memory), whole), "sequential": memory}
    return {name: infer_auto_device_map(model, limit, whole) for name, limit in limits.items()}


def score_map(device_map, graph, cluster):
    """Code between modules runs where its inputs are, as it does under accelerate."""
    if offloaded := [module for module, device in device_map.items() if device in ("cpu", "disk")]:
        return f"offloads {len(offloaded)} modules", "", ""
    owners = [(f"{module}.", device) for module, device in device_map.items()]
    device = np.array([next((d for key, d in owners if f"{m}.".startswith(key)), -1) for m in graph.modules])
    producers, readers = graph.edges
    for op in np.flatnonzero(device < 0):
        device[op] = device[producers[readers == op]].max(initial=0)
    assignment = np.zeros((1, graph.num_groups), int)
    assignment[0, graph.group_of] = device
    sim = lp.Simulator(graph, cluster)
    verdict = "fits" if sim.fits(assignment)[0] else "out of memory"
    return verdict, f"{sim.step_times(assignment)[0] * 1e3:.0f}", peaks(sim.peak_memory(assignment)[0])


def peaks(values):
    return ", ".join(f"{value / GIB:.2f}" for value in values)


def score_ours(graph, cluster, granularity, placer, evaluations):
    try:
        plan = lp.place(graph, cluster, placer, lp.Budget(evaluations=evaluations), granularity=granularity)
    except lp.NoFitError as error:
        return "refused: none exists" if error.proved else "refused: none found", "", ""
    return "fits", f"{plan.step_time * 1e3:.0f}", peaks(plan.peak_memory)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 64, 256])
    parser.add_argument("--placer", default="anneal")
    parser.add_argument("--evaluations", type=int, default=20_000)
    args = parser.parse_args()
    devices = [{"kind": "V100-PCIe", "memory": size * GIB} for size in CARDS]
    cluster, rows = lp.Cluster(devices, {"bandwidth": "12 GB/s", "latency": "10 us"}), []
    maps = accelerate_maps(load_example("llama7b", Options()).model)
    for batch in args.batches:
        graph = lp.load_graph("llama7b", batch_size=batch)
        for granularity in ("op", "module"):
            result = score_ours(graph, cluster, granularity, args.placer, args.evaluations)
            rows.append((batch, f"laplacer, by {granularity}", *result))
        rows += [
            (batch, f"accelerate, {name}", *score_map(one, graph, cluster)) for name, one in maps.items()
        ]
    write_result(
        "llama_fit",
        "Llama-7B on cards of 8, 8, 4 and 2 GiB",
        "Inference in fp16 on 1,024 tokens, without a key-value cache: "
        f"{graph.weight_bytes.sum() / GIB:.1f} GiB of weights. V100 rates, 12 GB/s links. "
        f"Ours are `{args.placer}` with {args.evaluations:,} evaluations. "
        "All times and peaks are simulated, accelerate's under the same stream model.",
        table(["batch", "plan", "result", "step (ms)", "peak per card (GiB)"], rows),
    )
