"""How much work a placer may do."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from laplacer.placers.settings import Count, check_settings
from laplacer.problem.units import Seconds

DEFAULT_SECONDS = 20.0


@dataclass(frozen=True)
class Budget:
    """A search ends when its seconds or its evaluations run out; with neither given, after 20 s.

    Seconds are wall time, without imports and compilation. With `evaluations` alone, a seed gives
    the same plan on every run on one machine. `threads` defaults to numba's setting, or to fewer where
    each would take hundreds of megabytes.
    """

    seconds: Annotated[Seconds, Field(gt=0)] | None = None
    evaluations: Count | None = None
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None

    def __post_init__(self) -> None:
        check_settings(self, "budget")
        if self.seconds is None and self.evaluations is None:
            object.__setattr__(self, "seconds", DEFAULT_SECONDS)
