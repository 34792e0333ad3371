"""One budget, spent on several searches."""

import math
from collections.abc import Callable
from dataclasses import replace

from laplacer.cost import CostModel
from laplacer.placers.budget import Budget
from laplacer.placers.protocol import Start
from laplacer.problem import Plan
from laplacer.search import Search, clock
from laplacer.search.tracker import BRIEF

RunPlacer = Callable[[CostModel, Budget, Start | None], Plan]  # the placer, which may go on from the start


class Spending:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._began, self.evaluations = budget, clock.now(), 0
        self.untried: dict[str, None] = {}  # what the budget did not allow, in words

    @property
    def seconds(self) -> float:
        return clock.now() - self._began

    def left(self, share: float = 1.0) -> tuple[float, float]:
        """The seconds and evaluations that remain of this share of the budget."""
        seconds, evaluations = self._budget.seconds or math.inf, self._budget.evaluations or math.inf
        return share * seconds - self.seconds, share * evaluations - self.evaluations

    def is_spent(self, share: float = 1.0) -> bool:
        seconds, evaluations = self.left(share)
        return seconds <= 0 or evaluations < 1

    def has_time_for(self, seconds: float, share: float = 1.0) -> bool:
        """As `Search.has_time_for`, within this share of the budget."""
        return seconds <= max(BRIEF, self.left(share)[0])

    def part(self, seconds: float, evaluations: float) -> Budget:
        """A budget for one search, which always allows a first candidate."""
        return replace(
            self._budget,
            seconds=self._budget.seconds and max(seconds, 1e-6),
            evaluations=self._budget.evaluations and max(int(evaluations), 1),
        )

    def new_probe(self, model: CostModel, share: float) -> Search:
        """A search that ends when this share of the budget is spent."""
        budget = self.part(*self.left(share))
        return Search(model, 0, budget.seconds, budget.evaluations)
