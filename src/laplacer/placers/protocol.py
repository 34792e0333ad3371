"""What a placer is, and the bookkeeping that the built-in ones share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from laplacer.cost.compiled import thread_limit
from laplacer.cost.model import CostModel, as_cost_model
from laplacer.placers.budget import Budget
from laplacer.placers.settings import check_settings
from laplacer.problem import Plan
from laplacer.search.pipeline import is_pipelined, schedules_share, score_other_schedules
from laplacer.search.tracker import CheckedSearch, Search, refuse_if_nothing_fits

Start = Callable[[Search], None]  # scores candidates before the placer runs


class Placer(Protocol):
    def place(self, simulator: CostModel, budget: Budget, seed: int) -> Plan:
        """Return a plan that fits, such as `simulator.plan(assignment, order)`."""
        ...


@dataclass(frozen=True, kw_only=True)
class SearchPlacer:
    """Write `run`, and get checked settings, the budget, the search curve and Ctrl-C for free."""

    name: ClassVar[str] = ""
    uses_start: ClassVar[bool] = False  # set it to allow `warm_start`, if `run` goes on from `search.best`

    def __post_init__(self) -> None:
        check_settings(self, f"placer {self.name or type(self).__name__}")

    def load(self) -> None:
        """Import what `run` needs. This happens before the clock starts."""

    def run(self, search: Search) -> None:
        """Score candidates with `search.score` until done, or until `search.exhausted`."""
        raise NotImplementedError

    def place(self, simulator: CostModel, budget: Budget, seed: int, start: Start | None = None) -> Plan:
        model, interrupted = as_cost_model(simulator), False
        refuse_if_nothing_fits(model)
        self.load()
        is_built_in = type(self).__module__.startswith("laplacer.")
        search = (Search if is_built_in else CheckedSearch)(model, seed, budget.seconds, budget.evaluations)
        token = thread_limit.set(budget.threads or thread_limit.get())
        try:
            if start:
                start(search)
            self._run_and_reorder(search)
        except KeyboardInterrupt:
            if not search.fits:
                raise
            interrupted = True
        finally:
            thread_limit.reset(token)
        return search.plan(self.name or type(self).__name__, interrupted)

    def _run_and_reorder(self, search: Search) -> None:
        """With micro-batches, the end of the budget tries the best assignment in other schedules."""
        if not is_pipelined(search.model):
            self.run(search)
            return
        with search.share(1 - schedules_share(search)):
            self.run(search)
        score_other_schedules(search, search.incumbent.assignment, search.incumbent.order)
