"""`microbatches="auto"`: quick plans at a few counts, paid for from the placer's budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from laplacer.cost.model import CostModel
from laplacer.errors import NoFitError
from laplacer.placers.budget import Budget
from laplacer.placers.options.spending import RESCUE_SHARE, Run, Spending, is_large
from laplacer.problem import Graph, Plan
from laplacer.problem.graph import MAX_OPS
from laplacer.problem.plan import Progress
from laplacer.search.contiguous import score_contiguous
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.heft import score_heft
from laplacer.search.tracker import Search

_WORTHWHILE = 0.95  # a larger count must cut the step time to this share
_BUDGET_SHARE = 0.25
_MOST = 1024


def place_with_best_count(
    graph: Graph, build: Callable[[Graph], CostModel], run: Run, budget: Budget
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
    plan = run(model, probes.part(*probes.left()), None)
    return replace(
        plan,
        search_seconds=plan.search_seconds + seconds,
        evaluations=plan.evaluations + evaluations,
        curve=[Progress(at + seconds, count + evaluations, time) for at, count, time in plan.curve],
        details={**plan.details, "microbatch_probes": probes.step_times},
    )


def counts_to_try(graph: Graph) -> Iterator[int]:
    """1, then each first divisor of the batch that doubles the last, and the largest divisor allowed."""
    limit = min(_MOST, MAX_OPS // graph.num_ops)
    divisors = [count for count in range(1, limit + 1) if (graph.batch_size or _MOST) % count == 0]
    last = 0
    for count in divisors:
        if count >= 2 * last or count == divisors[-1]:
            yield (last := count)


class _Probes(Spending):
    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.step_times: dict[str, float | None] = {}  # by count; None where the probe did not fit
        self.chosen: Search | None = None

    def choose(self, graph: Graph, build: Callable[[Graph], CostModel]) -> CostModel:
        """Go up until two counts in a row gain too little. Counts that provably cannot fit cost nothing."""
        refusal, misses = None, 0
        for count in counts_to_try(graph):
            fits = self.chosen is not None and self.chosen.fits
            share = _BUDGET_SHARE if fits else RESCUE_SHARE
            seconds, evaluations = self.left(share)
            # A probe takes about as long as all before it, since each doubles the ops.
            is_spent = evaluations < 1 or seconds < self.seconds
            is_enough = fits and (misses == 2 or is_large(graph.num_ops, count))
            if self.chosen is not None and (is_spent or is_enough):
                break
            model = build(graph.split_batch(count))
            if not model._uses_order:
                return model
            try:
                refuse_if_nothing_fits(model)
            except NoFitError as error:
                if model.tables.state.sum() > model.cluster.memory.sum():
                    raise  # splitting the batch does not shrink the state
                refusal = error
                continue
            if evaluations < 1:
                return model
            search = self.new_probe(model, share)
            score_contiguous(search, shortlist=1)
            if not search.exhausted:
                score_heft(search)  # a wide graph gains from branches, which no contiguous split shows
            self.evaluations += search.evaluations
            self.step_times[str(count)] = search.incumbent.step_time if search.fits else None
            is_better = self.chosen is None or _gains(search, self.chosen)
            self.chosen, misses = (search, 0) if is_better else (self.chosen, misses + 1)
        if self.chosen is None:
            raise refusal or NoFitError("no count of micro-batches fits.")
        return self.chosen.model


def _gains(probe: Search, chosen: Search) -> bool:
    if not chosen.fits:
        return probe.incumbent.overflow < _WORTHWHILE * chosen.incumbent.overflow
    return probe.fits and probe.incumbent.step_time < _WORTHWHILE * chosen.incumbent.step_time
