"""What a cost model must offer, and what it may say of itself."""

from dataclasses import dataclass
from typing import Literal, Protocol

from numpy.typing import ArrayLike

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Bools, Floats

_VALUES = {
    "uses_order": (True, False),
    "time_rule": ("stream", "dataflow", "max_load", None),
    "memory_rule": ("stream", "state", None),
}


class Scorer(Protocol):
    """All that a cost model of your own needs. It may offer `lower_bound()` and `capabilities` too."""

    def step_times(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats: ...

    def fits(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Bools: ...


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a search may assume of a cost model. By default nothing: every plan goes through its methods.

    `uses_order=False` says that the order changes no step time, so that no search spends its budget on it.
    `time_rule` names the built-in model whose step times these are exactly. `memory_rule` names the count of
    bytes by which plans fit: the stream model's, or resident state alone. Knowing the rules lets a search
    score a move incrementally, prove a bound, or refuse at once what cannot fit.
    """

    uses_order: bool = True
    time_rule: Literal["stream", "dataflow", "max_load"] | None = None
    memory_rule: Literal["stream", "state"] | None = None

    def __post_init__(self) -> None:
        for name, values in _VALUES.items():
            if (value := getattr(self, name)) not in values:
                raise LaplacerError(f"capabilities: {name} = {value!r}. Give one of {values}.")
