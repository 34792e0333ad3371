"""A traced graph, checked and taken apart once for all strategies."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from laplacer.errors import LaplacerError
from laplacer.lowering.strategies.dataflow import Dataflow, dataflow_of
from laplacer.lowering.strategies.layers import Layers, layers_of
from laplacer.lowering.strategies.tensor_split import TensorSplit, tensor_split
from laplacer.problem import Graph
from laplacer.problem.generation_facts import DECODING
from laplacer.sources.options import OPTIMIZER_COPIES


@dataclass(frozen=True, eq=False)
class Anatomy:
    """All that strategies need to know of a graph's structure."""

    flow: Dataflow
    layers: Layers
    split: TensorSplit | None
    recomputes: bool  # the model checkpoints its own blocks
    generates: bool
    reused_weight: str  # an op past the embedding whose weight another such op reads too; empty if none
    assumptions: str  # what its trace counted in the place of data


_known = WeakKeyDictionary[Graph, Anatomy]()


def anatomy_of(graph: Graph) -> Anatomy:
    if lack := what_is_lacking(graph):
        raise LaplacerError(f"{graph.name} cannot take a strategy: {lack}.")
    if graph not in _known:
        flow = dataflow_of(graph)
        layers = layers_of(graph, flow)
        # A linear layer has one product with its weight in the backward pass, unless it runs again.
        recomputes = (flow.is_linear & graph.backward).sum() > (flow.is_linear & ~graph.backward).sum()
        assumed = graph.info.get("assumes")
        assumptions = " and ".join(map(str, assumed)) if isinstance(assumed, list) else ""
        split = tensor_split(graph, flow, layers)
        generates, reused = DECODING in graph.info, _reused_weight(graph, flow, layers)
        _known[graph] = Anatomy(flow, layers, split, bool(recomputes), generates, reused, assumptions)
    return _known[graph]


def _reused_weight(graph: Graph, flow: Dataflow, layers: Layers) -> str:
    """The name of an op whose weight another op reads too, or "". Such ops are in one group."""
    is_trained = (graph.per_group(graph.gradient_bytes) > 0)[graph.group_of]
    is_user = is_trained & ~graph.backward & ~flow.casts_weight & (layers.of_op > 0)
    is_repeated = is_user & (graph.per_group(is_user) > 1)[graph.group_of]
    return graph.op_names[is_repeated.argmax()] if is_repeated.any() else ""


def what_is_lacking(graph: Graph) -> str:
    """Why the graph cannot take a strategy, and what to do about it. Empty if it can take one."""
    if graph.pinned or graph.barred:
        return "it has pins or bars, and a strategy chooses the devices itself. Lift them"
    is_trained = bool(graph.backward.any())
    for is_there, what in (
        (graph.op_sizes, "the sizes of its ops"),
        (graph.info.get("source") == "trace", "the calls of a PyTorch model"),
        (graph.batch_size, "a batch size"),
        (not is_trained or str(graph.info.get("optimizer")) in OPTIMIZER_COPIES, "an optimizer"),
    ):
        if not is_there:
            return (
                f"it lacks {what}. Make the graph from the model, with laplacer.trace or graph=hf:<model>, "
                "or place it without a strategy"
            )
    return ""
