"""`place` with a strategy."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.plan import plan_of, shortage_of
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.errors import LaplacerError, NoFitError
from laplacer.lowering.strategies.rules import NO_GENERATION, NO_PAIRS, check_strategy
from laplacer.placers.budget import Budget
from laplacer.placers.strategies.advice import remedies
from laplacer.placers.strategies.device_sets import in_placed_order, layer_problem, order_matters
from laplacer.placers.strategies.search import StrategySearch
from laplacer.placers.strategies.stages import StageChooser
from laplacer.problem import Plan, Strategy
from laplacer.problem.plan_summary import UNTRIED
from laplacer.problem.strategy import given_fields
from laplacer.problem.strategy_summary import describe

_MOST_PLACER_SECONDS, _MOST_PLACER_EVALUATIONS = 2.0, 20_000  # its graph is a short chain


def place_strategy(job: Job, given: Strategy, budget: Budget, place: Callable[..., Plan]) -> Plan:
    """`place` runs the chosen placer on a graph and a cluster, within a `budget`."""
    search, interrupted = StrategySearch(job, given, budget), False
    check_strategy(job.graph, job.anatomy, job.cluster, given)
    try:
        search.run()
        placer = _place_stages(search, place)
    except KeyboardInterrupt:
        if not search.steps:
            raise
        placer, interrupted = "", True
    if not search.steps:
        raise _failure(search)
    best, *others = search.ranked()
    plan = plan_of(best, others, [*_left_out(job, given), *_run_otherwise(job, best.strategy)])
    return replace(
        plan,
        placer="strategies" + f" and {placer}" * bool(placer),
        evaluations=len(search.steps),
        search_seconds=search.seconds,
        curve=search.curve,
        interrupted=interrupted,
        details={**plan.details, **({UNTRIED: ["all strategies"]} if search.is_cut_short else {})},
    )


def _place_stages(search: StrategySearch, place: Callable[..., Plan]) -> str:
    """Let the placer order the best pipeline whose order matters. Returns its name, if it ran."""
    step = next(filter(order_matters, search.ranked()), None)
    if step is None or search.is_spent:
        return ""
    seconds, evaluations, threads = search.budget.seconds, search.budget.evaluations, search.budget.threads
    seconds = seconds and min(max(seconds - search.seconds, 1e-3), _MOST_PLACER_SECONDS)
    budget = Budget(seconds, min(evaluations or _MOST_PLACER_EVALUATIONS, _MOST_PLACER_EVALUATIONS), threads)
    try:
        plan = place(*layer_problem(step), budget=budget)
    except NoFitError:  # its count of memory is cruder than a strategy's
        return ""
    if plan.interrupted:  # the placer kept its plan on Ctrl-C, and the whole search must stop too
        raise KeyboardInterrupt
    way = replace(step.way, devices=in_placed_order(step.way.devices, plan))
    search.simulate(StageChooser(RankTimes(search.job, way), search.given))
    return plan.placer


def _failure(search: StrategySearch) -> LaplacerError:
    job, given, nearest = search.job, search.given, search.nearest
    if nearest is None:
        return LaplacerError(
            f"no strategy for {job.graph.name} on {job.cluster.name} has the fields of {given}: they rule "
            "each other out, or make too many micro-batches to simulate. Leave some of them out."
        )
    shortage = shortage_of(job, nearest.way, nearest.memory.parts)
    subject = f"no strategy{' with these fields' * bool(given_fields(given))} fits"
    return NoFitError(f"{subject}. With {describe(nearest.strategy)}, {shortage}. {remedies(job, given)}")


def _run_otherwise(job: Job, chosen: Strategy) -> Iterator[str]:
    """Notes on where `apply` would not do what was simulated."""
    is_eager = chosen.recompute == "selective" or chosen.schedule == "zero_bubble"
    if job.is_compiled and is_eager:
        yield "`apply` would not compile the blocks under this strategy. For its figures, leave compiled out."
    if chosen.microbatch_size != job.batch and _loss_terms(job) > 1:
        yield (
            "The loss has several terms. If they divide by different counts, parts of the batch cannot be "
            "weighed, and `apply` says so at the first step. Then divide all terms by one count."
        )


def _loss_terms(job: Job) -> int:
    """How many forward ops reduce the batch to one number."""
    graph, flow = job.graph, job.anatomy.flow
    sizes = (flow.sizes[op] for op in (flow.is_activation & ~graph.backward).nonzero()[0].tolist())
    return job.is_training * sum(
        each.holds_batch and not any(result and result.shape for result in each.results)
        for each in sizes
        if each
    )


def _left_out(job: Job, given: Strategy) -> Iterator[str]:
    """Notes on the kinds of parallelism that the search could not consider."""
    split, layers = job.anatomy.split, job.anatomy.layers
    if job.cluster.num_devices == 1:
        return
    if given.tensor is None and (reason := split.doubt if split else NO_PAIRS):
        yield f"Tensor parallelism was left out, since {reason}."
    obstacle = layers.no_pipeline or "the model checkpoints its own blocks" * job.anatomy.recomputes
    if job.anatomy.generates and not obstacle:
        obstacle = f"{NO_GENERATION}. To plan one for a serving engine, give strategy.pipeline"
    if given.pipeline is None and obstacle:
        yield f"Pipelines were left out, since {obstacle}."
