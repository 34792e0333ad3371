"""The quick plans by which the outer search compares choices."""

import math
from dataclasses import replace

from laplacer.cost.step_model import StepModel
from laplacer.cost.tables import index
from laplacer.placers.choices.results import Found
from laplacer.problem.arrays import ints
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search import Search
from laplacer.search.balancing import score_quick_plans
from laplacer.search.contiguous.scoring import score_brief_split
from laplacer.search.pipeline import is_pipelined, one_f_one_b
from laplacer.search.scheduling.heft import score_heft
from laplacer.search.starts import on_one_device

_SPLIT_SHARE = 0.1  # of a probe's seconds
_MOST_OPS_FOR_HEFT = 10_000


def one_device(step: StepModel) -> Found | None:
    """The plan that `auto` must never lose to, if it fits. It is a yardstick, and counts as no evaluation."""
    evaluator, assignment = step.evaluator, on_one_device(step.evaluator)
    order = one_f_one_b(evaluator, assignment) if is_pipelined(evaluator) else index(evaluator.order)
    times, overflow = evaluator.score(assignment[None], order[None])
    if overflow[0] > 0 or times[0] == math.inf:
        return None
    return Found(float(times[0]), lambda: replace(step.plan(ints(assignment), ints(order)), placer="single"))


def probe(search: Search) -> None:
    """Score a contiguous split, and HEFT where it is quick and has a choice."""
    evaluator = search.evaluator
    score_brief_split(search, _SPLIT_SHARE, shortlist=1)
    if UNTRIED in search.details or search.progress >= 1:
        score_quick_plans(search)
    has_replicas = evaluator.graph.replicas > 1  # then there are many more choices to probe
    is_slow = has_replicas and evaluator.graph.num_ops > _MOST_OPS_FOR_HEFT
    if evaluator.cluster.num_devices > 1 and not (is_slow or search.exhausted):
        score_heft(search)  # a wide graph gains from branches, which no contiguous split shows
