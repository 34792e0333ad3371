"""How near an experiment's graphs are to those that a policy was trained on."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.files import located
from laplacer.rl.curriculum import TRAINING, draw_problem
from laplacer.search.warm.sketch import sketch
from laplacer.similarity import placement_kernel
from laplacer.sources import load_graph
from laplacer.sources.architectures import trace_architecture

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
    """Every traced graph that the policy's file names, then others, drawn again from its seed.

    Tracing is slow, so the first variant of each architecture stands for all.
    """
    from laplacer.rl.policy_file import SHIPPED, read_training  # this imports torch

    settings = read_training(SHIPPED if policy == "shipped" else policy)
    if missing := [name for name in ("seed", "problems", "families", "graphs") if name not in settings]:
        raise LaplacerError(f"{policy} does not record its {missing[0]}. Give a file from `laplacer train`.")
    traced = {source: load_graph(source) for source in settings["graphs"]}
    yield from traced.items()
    fingerprints = {graph.fingerprint for graph in traced.values()}
    first_trace = cache(partial(trace_architecture, seed=0))
    for number in range(min(settings["problems"], _MOST_PROBLEMS)):
        seed = (settings["seed"], TRAINING, number)
        graph = draw_problem(
            seed, settings["families"], settings["graphs"], lambda family, _: first_trace(family)
        ).graph.whole
        if graph.fingerprint not in fingerprints:
            fingerprints.add(graph.fingerprint)
            yield f"{graph.name} (problem {number})", graph
