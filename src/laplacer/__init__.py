"""Device placement for neural networks: which op runs on which GPU, and in what order."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laplacer.cost import Simulator as Simulator
    from laplacer.errors import LaplacerError as LaplacerError
    from laplacer.errors import NoFitError as NoFitError
    from laplacer.placers import Budget as Budget
    from laplacer.placers import place as place
    from laplacer.problem import Cluster as Cluster
    from laplacer.problem import Graph as Graph
    from laplacer.problem import GraphBuilder as GraphBuilder
    from laplacer.problem import Plan as Plan
    from laplacer.problem import Strategy as Strategy
    from laplacer.problem import load_plan as load_plan
    from laplacer.runtime import apply as apply
    from laplacer.runtime import dispatch as dispatch
    from laplacer.sources import load_cluster as load_cluster
    from laplacer.sources import load_graph as load_graph
    from laplacer.sources import trace as trace

__version__ = "0.2.0"

# Names load on first use, so that `import laplacer` pays for neither torch nor numba.
_HOMES = {
    "Budget": "placers",
    "Cluster": "problem",
    "Graph": "problem",
    "GraphBuilder": "problem",
    "LaplacerError": "errors",
    "NoFitError": "errors",
    "Plan": "problem",
    "Simulator": "cost",
    "Strategy": "problem",
    "apply": "runtime",
    "dispatch": "runtime",
    "load_cluster": "sources",
    "load_graph": "sources",
    "load_plan": "problem",
    "place": "placers",
    "trace": "sources",
}
_SUBPACKAGES = (
    "collectives",
    "cost",
    "datasets",
    "nn",
    "placers",
    "report",
    "rl",
    "runtime",
    "similarity",
    "spmv",
)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"laplacer.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"laplacer.{name}")
    raise AttributeError(f"module 'laplacer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBPACKAGES, "__version__"]
