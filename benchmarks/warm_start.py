"""Edited models: how soon a search reaches a cold search's step time, with and without a warm start."""

import math
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from common import options, table, write_result

import laplacer as lp


def transformer(config, architecture, layers):
    import transformers

    from laplacer.sources.huggingface import from_config
    from laplacer.sources.options import Options

    settings = getattr(transformers, config)(architectures=[architecture], num_hidden_layers=layers)
    return from_config(settings, "gpt2", Options(8, 512, "float32", training=True)).graph()


def translator(layers):
    import torch

    from laplacer.sources.nmt import Translator

    with torch.device("meta"):
        model, words = Translator(layers=layers), torch.zeros(128, 16, dtype=torch.long)
    return lp.trace(model, (words,) * 3, training=True)


EDITS = {  # the bundled graph that was solved, its micro-batches, and the edited graph
    "gpt2, 12 to 16 layers": ("gpt2", 4, partial(transformer, "GPT2Config", "GPT2LMHeadModel", 16)),
    "nmt, 4 to 5 layers": ("nmt", 1, partial(translator, 5)),
    "nasnet, batch 16 to 24": ("nasnet", 1, partial(lp.load_graph, "nasnet", batch_size=24)),
    "pnasnet, batch 16 to 8": ("pnasnet", 1, partial(lp.load_graph, "pnasnet", batch_size=8)),
    "inception_v3, batch 32 to 64": (
        "inception_v3",
        1,
        partial(lp.load_graph, "inception_v3", batch_size=64),
    ),
}


def edited_graph(label, folder):
    path = folder / f"{label}.json.gz"
    if not path.exists():
        EDITS[label][2]().save(path)
    return lp.load_graph(path)


def time_to(plan, step_time):
    return next((point.seconds for point in plan.curve if point.step_time <= step_time), math.inf)


def race(pairs, slack):
    """Medians over seeds of both times and of their ratio, and how many warm runs arrived."""
    times = [[time_to(plan, pair[0].step_time * (1 + slack)) for plan in pair[:2]] for pair in pairs]
    cold, warm = (median(column) for column in zip(*times, strict=True))
    sooner, arrived = median(a / b for a, b in times), sum(b < math.inf for _, b in times)
    shown = [f"{warm:.2f}", f"{sooner:.2g}×"] if warm < math.inf else ["never", "none"]
    return [f"{cold:.2f}", *shown, f"{arrived} of {len(pairs)}"]


def quality(pairs):
    starts = [warm.details["warm_start"] for _, warm, _ in pairs]
    times = [[start["step_time"] or math.inf for start in starts]]
    times += [[plan.step_time for plan in plans] for plans in zip(*pairs, strict=True)]
    found = [starts[0]["graph"], f"{starts[0]['similarity']:.3f}"]
    cost = median(start["seconds"] for start in starts)
    return [*found, f"{cost:.2f}", *(f"{1e3 * median(column):.1f}" for column in times)]


def main(scratch):
    parser = options(__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--graphs", type=Path, default=scratch, help="keeps edited graphs between runs")
    given = parser.parse_args()
    budget, solved = lp.Budget(given.seconds, threads=1), scratch / "solved"
    place = partial(lp.place, cluster=lp.load_cluster("4xV100-pcie"), placer="anneal", budget=budget)
    for name, microbatches, _ in EDITS.values():
        graph = lp.load_graph(name)
        graph.save(solved / name / "graph.json.gz")
        place(graph, microbatches=microbatches, seed=given.seeds).save(solved / name / "plan.json")
    runs = {}
    for label, (_, microbatches, _) in EDITS.items():
        run = partial(place, edited_graph(label, given.graphs), microbatches=microbatches)
        ways = {}, {"warm_start": solved}, {"budget": lp.Budget(given.seconds / 3, threads=1)}
        runs[label] = [[run(seed=seed, **way) for way in ways] for seed in range(given.seeds)]
    columns = ["edit", "cold, s", "warm, s", "sooner by", "warm runs that got there"]
    write_result(
        "warm_start",
        "Warm starts on edited models",
        f"`anneal` on 4xV100-pcie, {given.seconds:g} s on one thread, medians of {given.seeds} seeds; "
        "gpt2 has 4 micro-batches. The folder holds all five unedited models, each solved with the same "
        "budget and another seed. Warm times include reading and comparing them. The aim is 3× sooner.",
        "## Time to reach the cold search's final step time",
        table(columns, [[label, *race(pairs, 0)] for label, pairs in runs.items()]),
        "## Time to come within 1% of it",
        table(columns, [[label, *race(pairs, 0.01)] for label, pairs in runs.items()]),
        "## The start, and simulated step times in ms",
        "Annealing cools over its whole budget, so a cold search with less time also arrives sooner. The "
        "last column shows what that alone gives.",
        table(
            ["edit", "nearest", "similarity", "start's cost, s", "start", "cold", "warm", "cold, ⅓ budget"],
            [[label, *quality(pairs)] for label, pairs in runs.items()],
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
