"""Cost models: step time, memory and lower bounds."""

from laplacer.cost.model import CostModel, Scorer
from laplacer.cost.stream import Simulator
from laplacer.cost.timeline import Timeline

COST_MODELS: dict[str, type[CostModel]] = {
    "stream": Simulator,
}

__all__ = ["COST_MODELS", "CostModel", "Scorer", "Simulator", "Timeline"]
