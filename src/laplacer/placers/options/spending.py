"""One budget, spent on several searches."""

import math
from collections.abc import Callable
from dataclasses import replace

from laplacer.cost import CostModel
from laplacer.placers.budget import Budget
from laplacer.placers.protocol import Start
from laplacer.problem import Plan
from laplacer.problem.plan import Progress
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search import Search, clock
from laplacer.search.tracker import BRIEF

RunPlacer = Callable[[CostModel, Budget, Start | None], Plan]  # the placer, which may go on from the start

# Limits on micro-batches for speed's sake. They are lifted while nothing fits, and probing may take longer.
_MOST_MICROBATCHES, _MOST_OPS = 64, 200_000
RESCUE_SHARE = 0.6


def is_auto(count: object) -> bool:
    return isinstance(count, str) and count.casefold() == "auto"


def is_large(ops: int, microbatches: int) -> bool:
    return microbatches > 1 and (microbatches > _MOST_MICROBATCHES or microbatches * ops > _MOST_OPS)


def with_untried(plan: Plan, *options: str) -> Plan:
    """The plan, with a note that the budget did not allow trying these options."""
    untried = list(dict.fromkeys([*options, *plan.details.get(UNTRIED, ())]))
    return replace(plan, details={**plan.details, UNTRIED: untried}) if options else plan


class Spending:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._began, self.evaluations = budget, clock.now(), 0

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

    def spend_rest(self, work: Callable[[Budget], Plan], keep: float = 0.0) -> Plan:
        """The plan that `work` makes on what is left but `keep` seconds, with all spent before counted in."""
        seconds, evaluations, left = self.seconds, self.evaluations, self.left()
        plan = work(self.part(max(left[0] - keep, left[0] / 2), left[1]))
        return replace(
            plan,
            search_seconds=self.seconds,
            evaluations=plan.evaluations + evaluations,
            curve=[Progress(at + seconds, count + evaluations, time) for at, count, time in plan.curve],
        )

    def new_probe(self, model: CostModel, share: float) -> Search:
        """A search that ends when this share of the budget is spent."""
        budget = self.part(*self.left(share))
        return Search(model, 0, budget.seconds, budget.evaluations)
