"""How near an experiment's graphs are to those that a policy was trained on."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.files import located
from laplacer.rl.curriculum import TRAINING, draw_problem, training_graph
from laplacer.rl.training_settings import ALL_FAMILIES, TrainingSettings
from laplacer.search.warm.sketch import sketch
from laplacer.similarity import placement_kernel
from laplacer.sources import load_graph
from laplacer.sources.architectures import trace_architecture

_MOST_PROBLEMS = 200  # they are drawn independently, so the first ones are a fair sample
# The family of `sources/architectures/` whose graphs are variations on each bundled model.
_FAMILY_OF_BUNDLED = {
    "resnet50": "resnext",
    "inception_v3": "inception",
    "nasnet": "searched_cells",
    "pnasnet": "searched_cells",
    "nmt": "recurrent",
    "bert": "transformer",
    "gpt2": "transformer",
    "llama7b": "transformer",
}
_DRAWN_NAME = re.compile(r"([a-z_]+)(?:-\d+){1,2}")  # as in unet-7 or towers-100-7


class Nearest(NamedTuple):
    name: str = ""
    similarity: float | None = None


def nearest_training_graphs(graphs: Mapping[str, Graph], policy: str) -> dict[str, Nearest]:
    """The most similar training graph for each of `graphs`. `policy` is a policy file, or "shipped"."""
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


def warn_if_seen(label: str, settings: TrainingSettings, tested: Mapping[str, Graph]) -> None:
    """Warn if the method `label` is pretrained on a graph that it is tested on, or on that graph's family."""
    trained, keys = [training_graph(source) for source in settings.graphs], f"methods.{label}.pretrain"
    seen = [name for name, graph in tested.items() if any(_is_same_model(graph, one) for one in trained)]
    if seen:
        warnings.warn(
            f"{label} is pretrained on {', '.join(seen)}, so its test there is not zero-shot. "
            f"To hold it out, set {keys}.graphs, which is now {list(settings.graphs)}.",
            stacklevel=1,
        )
    related = {name: family for name in tested if (family := _family_of(tested[name])) in settings.families}
    if related:
        warnings.warn(
            f"{label} is pretrained on variants of the architecture of {', '.join(related)}, so its test "
            "there does not show transfer to a new architecture. For that, give "
            f"{keys}.families without {', '.join(dict.fromkeys(related.values()))}.",
            stacklevel=1,
        )


def _is_same_model(graph: Graph, other: Graph) -> bool:
    """True also at another batch size, or for inference against training."""
    shared = len(set(graph.op_names) & set(other.op_names)) / min(graph.num_ops, other.num_ops)
    return graph.fingerprint == other.fingerprint or (graph.name == other.name and shared > 0.5)


def _family_of(graph: Graph) -> str:
    """The family of training graphs that is known to resemble this graph, or else an empty string."""
    if (drawn := _DRAWN_NAME.fullmatch(graph.name)) and drawn[1] in ALL_FAMILIES:
        return drawn[1]
    # The trace of a Hugging Face model with attention records its heads.
    return _FAMILY_OF_BUNDLED.get(graph.name, "transformer" if "heads" in graph.info else "")
