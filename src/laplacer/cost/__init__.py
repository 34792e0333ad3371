"""Cost models: step time, memory and lower bounds."""

from laplacer.cost.dataflow import DataflowSimulator
from laplacer.cost.max_load import MaxLoad
from laplacer.cost.model import CostModel
from laplacer.cost.protocol import Capabilities, Scorer
from laplacer.cost.stream import Simulator
from laplacer.cost.timeline import Timeline

COST_MODELS: dict[str, type[CostModel]] = {
    "stream": Simulator,
    "dataflow": DataflowSimulator,
    "max_load": MaxLoad,
}

__all__ = ["Capabilities", "CostModel", "DataflowSimulator", "MaxLoad", "Scorer", "Simulator", "Timeline"]
