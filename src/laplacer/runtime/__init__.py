"""Running a plan, and measuring what its ops and copies cost."""

from laplacer.runtime.placed import PlacedModel, apply
from laplacer.runtime.profiling import measure_link, profile

__all__ = ["PlacedModel", "apply", "measure_link", "profile"]
