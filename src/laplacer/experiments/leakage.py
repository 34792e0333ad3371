"""How near an experiment's graphs are to those that a policy was trained on."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.files import located
from laplacer.rl.curriculum import draw_problem
from laplacer.search.warm.sketch import sketch
from laplacer.similarity import placement_kernel
from laplacer.sources import load_graph

_MOST_PROBLEMS = 200  # they are drawn independently, so the first ones are a fair sample


class Nearest(NamedTuple):
    name: str = ""
    similarity: float | None = None


def nearest_training_graphs(graphs: Mapping[str, Graph], policy: str) -> dict[str, Nearest]:
    """By label. `policy` is a policy file, or "shipped"."""
    with located("training_graphs_of"):
        known = {name: sketch(graph).nodes for name, graph in training_graphs(policy)}
    gram = placement_kernel(n_jobs=1)([sketch(graph).nodes for graph in graphs.values()], known.values())
    return {
        label: Nearest(list(known)[row.argmax()], round(float(row.max()), 6))
        for label, row in zip(graphs, gram, strict=True)
    }


def training_graphs(policy: str) -> Iterator[tuple[str, Graph]]:
    """Every traced graph that the policy's file names, then generated ones, drawn again from its seed."""
    from laplacer.rl.policy_file import SHIPPED, load_policy  # these import torch
    from laplacer.rl.pretraining import TRAINING

    settings = load_policy(SHIPPED if policy == "shipped" else policy).training
    if missing := [name for name in ("seed", "problems", "families", "graphs") if name not in settings]:
        raise LaplacerError(f"{policy} does not record its {missing[0]}. Give a file from `laplacer train`.")
    traced = {source: load_graph(source) for source in settings["graphs"]}
    yield from traced.items()
    fingerprints = {graph.fingerprint for graph in traced.values()}
    for number in range(min(settings["problems"], _MOST_PROBLEMS)):
        seed = (settings["seed"], TRAINING, number)
        graph = draw_problem(seed, settings["families"], settings["graphs"]).graph.whole
        if graph.fingerprint not in fingerprints:
            yield f"{graph.name} (problem {number})", graph
