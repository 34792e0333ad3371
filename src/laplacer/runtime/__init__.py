"""Running a plan, and measuring what its ops and copies cost."""

from laplacer.runtime.dispatching import dispatch
from laplacer.runtime.entry import apply
from laplacer.runtime.links import measure_link
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.profiling import profile

__all__ = ["PlacedModel", "apply", "dispatch", "measure_link", "profile"]
