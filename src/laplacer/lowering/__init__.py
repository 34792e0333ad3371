"""From a graph and choices to tasks: what the simulator times, the report draws and the runtime runs."""

from laplacer.lowering.choices import Choices
from laplacer.lowering.lower import Lowered, lower
from laplacer.lowering.tasks import Tasks

__all__ = ["Choices", "Lowered", "Tasks", "lower"]
