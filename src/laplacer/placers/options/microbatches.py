"""`microbatches="auto"`: quick plans at a few counts, paid for from the placer's budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from laplacer.cost.model import CostModel
from laplacer.errors import NoFitError
from laplacer.placers.budget import Budget
from laplacer.problem import Graph, Plan
from laplacer.problem.graph import MAX_OPS
from laplacer.problem.plan import Progress
from laplacer.search import clock
from laplacer.search.contiguous import score_contiguous
from laplacer.search.heft import score_heft
from laplacer.search.tracker import Search, refuse_if_nothing_fits

_WORTHWHILE = 0.95  # a larger count must cut the step time to this share
# Limits for speed's sake, then those that hold while nothing fits.
_BUDGET_SHARE, _RESCUE_SHARE = 0.25, 0.6
_MOST, _RESCUE_MOST = 64, 1024
_MOST_OPS = 200_000


def place_with_best_count(
    graph: Graph,
    build: Callable[[Graph], CostModel],
    run: Callable[[CostModel, Budget], Plan],
    budget: Budget,
) -> Plan:
    """Probe, then `run` the chosen count's model on what is left of the budget."""
    probes = _Probes(budget)
    try:
        model = probes.choose(graph.whole, build)
    except KeyboardInterrupt:
        if probes.chosen is None or not probes.chosen.fits:
            raise
        plan = probes.chosen.plan("probe", interrupted=True)
        return replace(plan, search_seconds=probes.seconds, evaluations=probes.evaluations)
    seconds, evaluations = probes.seconds, probes.evaluations
    left = replace(
        budget,
        seconds=budget.seconds and max(budget.seconds - seconds, 1e-6),
        evaluations=budget.evaluations and budget.evaluations - evaluations,
    )
    plan = run(model, left)
    return replace(
        plan,
        search_seconds=plan.search_seconds + seconds,
        evaluations=plan.evaluations + evaluations,
        curve=[Progress(at + seconds, count + evaluations, time) for at, count, time in plan.curve],
        details={**plan.details, "microbatch_probes": probes.step_times},
    )


def counts_to_try(graph: Graph) -> Iterator[int]:
    """1, then each first divisor of the batch that doubles the last, and the largest divisor allowed."""
    limit = min(_RESCUE_MOST, MAX_OPS // graph.num_ops)
    divisors = [count for count in range(1, limit + 1) if (graph.batch_size or _RESCUE_MOST) % count == 0]
    last = 0
    for count in divisors:
        if count >= 2 * last or count == divisors[-1]:
            yield (last := count)


class _Probes:
    def __init__(self, budget: Budget) -> None:
        self.budget, self.began = budget, clock.now()
        self.searches: list[Search] = []
        self.chosen: Search | None = None

    @property
    def seconds(self) -> float:
        return clock.now() - self.began

    @property
    def evaluations(self) -> int:
        return sum(search.evaluations for search in self.searches)

    @property
    def step_times(self) -> dict[str, float | None]:
        """By count; None where the probe did not fit."""
        return {
            str(search.model.graph.microbatches): search.incumbent.step_time if search.fits else None
            for search in self.searches
        }

    def choose(self, graph: Graph, build: Callable[[Graph], CostModel]) -> CostModel:
        """Go up until two counts in a row gain too little. Counts that provably cannot fit cost nothing."""
        refusal, misses = None, 0
        for count in counts_to_try(graph):
            fits = self.chosen is not None and self.chosen.fits
            seconds, evaluations = self._left(_BUDGET_SHARE if fits else _RESCUE_SHARE)
            # A probe takes about as long as all before it, since each doubles the ops.
            is_spent = evaluations == 0 or (seconds is not None and seconds < self.seconds)
            is_enough = fits and (misses == 2 or count > _MOST or count * graph.num_ops > _MOST_OPS)
            if self.chosen is not None and (is_spent or is_enough):
                break
            model = build(graph.split_batch(count))
            if not model.uses_order:
                return model
            try:
                refuse_if_nothing_fits(model)
            except NoFitError as error:
                if model.tables.state.sum() > model.cluster.memory.sum():
                    raise  # splitting the batch does not shrink the state
                refusal = error
                continue
            if evaluations == 0:
                return model
            search = Search(model, 0, seconds, evaluations)
            self.searches.append(search)
            score_contiguous(search, shortlist=1)
            if not search.exhausted:
                score_heft(search)  # a wide graph gains from branches, which no contiguous split shows
            is_better = self.chosen is None or _gains(search, self.chosen)
            self.chosen, misses = (search, 0) if is_better else (self.chosen, misses + 1)
        if self.chosen is None:
            raise refusal or NoFitError("no count of micro-batches fits.")
        return self.chosen.model

    def _left(self, share: float) -> tuple[float | None, int | None]:
        seconds, evaluations = self.budget.seconds, self.budget.evaluations
        return (
            seconds and max(share * seconds - self.seconds, 1e-6),
            evaluations and max(int(share * evaluations) - self.evaluations, 0),
        )


def _gains(probe: Search, chosen: Search) -> bool:
    if not chosen.fits:
        return probe.incumbent.overflow < _WORTHWHILE * chosen.incumbent.overflow
    return probe.fits and probe.incumbent.step_time < _WORTHWHILE * chosen.incumbent.step_time
