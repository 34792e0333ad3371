"""Running a placer on the problems."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

from laplacer.datasets.entries import Result
from laplacer.datasets.problems import Problem
from laplacer.datasets.scoring import score
from laplacer.errors import NoFitError
from laplacer.experiments.jobs import on_threads, reason_of
from laplacer.placers import Budget, SearchPlacer, place
from laplacer.placers.protocol import Placer
from laplacer.problem import Plan
from laplacer.search import clock

_WARM_UP_SECONDS = 1.0


def plan_file(problem: Problem, seed: int) -> str:
    return f"{problem.name}.seed{seed}.json.gz"


def run_placer(placer: Placer, problem: Problem, budget: Budget, seed: int) -> tuple[Result, Plan | None]:
    """Run and score the placer. Finding no plan that fits is a result, and any other exception a failure."""
    began = clock.now()
    try:
        plan = _place(placer, problem, budget, seed)
    except NoFitError as error:
        seconds = clock.now() - began
        return Result(
            problem=problem.name, seed=seed, status="no fit", search_seconds=seconds, reason=str(error)
        ), None
    except (Exception, SystemExit) as error:
        return Result(problem=problem.name, seed=seed, status="failed", reason=reason_of(error)), None
    plan = replace(plan, search_seconds=clock.now() - began)
    return score(plan, problem, plan_file(problem, seed)), plan


def warm_up(placer: Placer, problem: Problem, budget: Budget) -> None:
    """Run the placer briefly, so that the first problem is not timed while torch imports parts of itself."""
    if budget.seconds and isinstance(placer, SearchPlacer):
        with suppress(Exception):  # the run itself will report it
            _place(placer, problem, replace(budget, seconds=min(budget.seconds, _WARM_UP_SECONDS)), 0)


def _place(placer: Placer, problem: Problem, budget: Budget, seed: int) -> Plan:
    with on_threads(budget.threads):
        # A copy, since what one run learns must not reach the next.
        plan = place(problem.graph, problem.cluster, deepcopy(placer), budget, seed)
    if plan.interrupted:
        raise KeyboardInterrupt  # a search that was cut short is no result
    return plan
