"""The quick plans by which the `auto` options compare their choices."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from laplacer.cost import CostModel
from laplacer.cost.tables import index
from laplacer.problem import Plan
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search import Search
from laplacer.search.balancing import score_quick_plans
from laplacer.search.contiguous.scoring import score_brief_split
from laplacer.search.heft import score_heft
from laplacer.search.pipeline import is_pipelined, one_f_one_b
from laplacer.search.starts import on_one_device

_SPLIT_SHARE = 0.1  # of a probe's seconds


class Found(NamedTuple):
    step_time: float
    plan: Callable[[], Plan]  # made only for the winner


def one_device(model: CostModel) -> Found | None:
    """The plan that `auto` must never lose to, if it fits. It is a yardstick, and counts as no evaluation."""
    assignment = on_one_device(Search(model))
    order = one_f_one_b(model, assignment) if is_pipelined(model) else index(model.order)
    times, overflow = model._score(assignment[None], order[None])
    if overflow[0] > 0 or times[0] == math.inf:
        return None
    return Found(float(times[0]), lambda: replace(model.plan(assignment, order), placer="single"))


def probe(search: Search, with_heft: bool) -> str:
    """Score a contiguous split and perhaps HEFT. Returns the name of the method whose plan is best."""
    score_brief_split(search, _SPLIT_SHARE, shortlist=1)
    if UNTRIED in search.details or search.progress >= 1:
        score_quick_plans(search)
    split = search.best
    if with_heft and not search.exhausted:
        score_heft(search)  # a wide graph gains from branches, which no contiguous split shows
    return "contiguous" if search.best is split else "heft"
