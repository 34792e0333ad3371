"""From an environment's options to the search that scores its plans, counts them and keeps the best."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from laplacer.cost.adapter import as_cost_model
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError, suggest
from laplacer.placers.budget import Budget
from laplacer.placers.entry import build_cost_model
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints
from laplacer.rl.environment import counted
from laplacer.search import Search
from laplacer.search.coarsen import coarse_labels
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.sources import load_cluster, load_graph

_OF_A_MODEL = ("graph", "cluster", "cost_model", "microbatches")
# Training libraries pass `render_mode` unasked. There is nothing to draw, and Gymnasium warns of that.
_OPTIONS = (*_OF_A_MODEL, "simulator", "budget", "search", "groups", "render_mode")


class Problem:
    """The problem behind an environment, and the `Search` that scores its plans.

    With `groups=`, `labels` says which groups are merged into one decision. Otherwise it is None.
    """

    def __init__(self, **options: Any) -> None:
        refuse_unknown("the environment", options, _OPTIONS)
        given = {name: value for name, value in options.items() if value is not None}
        groups = given.get("groups")
        if groups is not None and not is_count(groups):
            raise LaplacerError(f"groups = {groups!r}. Give a whole number from 1, or None to keep them all.")
        self.search = _given_search(given) if "search" in given else _new_search(given)
        self.evaluator = self.search.evaluator
        self.labels: Ints | None = None
        if groups is not None and groups < self.evaluator.graph.num_groups:
            self.labels = coarse_labels(self.evaluator, int(groups))

    def score(self, assignments: Index, orders: Index | None = None) -> tuple[Floats, Floats]:
        """Step times and overflows, or NaN for the rows that the budget no longer allows."""
        if self.search.pid != os.getpid():
            raise LaplacerError(
                "the search is another process's, so these steps would not count and their plans would be "
                'lost. Use make_vec without vectorization_mode="async", or DummyVecEnv for SubprocVecEnv.'
            )
        if self.search.exhausted:
            return np.full(len(assignments), np.nan), np.full(len(assignments), np.nan)
        times, overflow = counted(self.search.model, self.search.score, assignments, orders)
        is_scored = np.isfinite(times)
        return np.where(is_scored, times, np.nan), np.where(is_scored, overflow, np.nan)

    def plan(self, name: str) -> Plan:
        if self.search.best is None:
            raise LaplacerError("no plan has been simulated yet. Play an episode to its end first.")
        plan = self.search.plan(name)
        return replace(plan, curve=list(plan.curve), details=dict(plan.details))  # the search goes on


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def refuse_unknown(owner: str, options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            remedy = suggest(str(name), known) if known else "It takes none."
            raise LaplacerError(f"{owner} has no option {name!r}. {remedy}")


def _given_search(given: dict[str, Any]) -> Search:
    search = given["search"]
    if not isinstance(search, Search):
        raise LaplacerError(f"search is a {type(search).__name__}. Give the one that SearchPlacer.run gets.")
    _refuse_beside("search", given, (*_OF_A_MODEL, "simulator", "budget"))
    return search


def _new_search(given: dict[str, Any]) -> Search:
    budget = given.get("budget")
    if not isinstance(budget, Budget | None):
        raise LaplacerError(
            f"budget is a {type(budget).__name__}. Make one with laplacer.Budget(evaluations=1000)."
        )
    model = _model(given)
    search = Search(model) if budget is None else Search(model, 0, budget.seconds, budget.evaluations)
    refuse_if_nothing_fits(search.evaluator)
    return search


def _model(given: dict[str, Any]) -> CostModel:
    if "simulator" in given:
        _refuse_beside("simulator", given, _OF_A_MODEL)
        return as_cost_model(given["simulator"])
    if missing := [name for name in ("graph", "cluster") if name not in given]:
        raise LaplacerError(
            f'the environment has no {missing[0]}. Give both, as in graph="inception_v3", '
            'cluster="4xV100-pcie", or else a placer\'s `search` or `simulator`.'
        )
    graph = given["graph"] if isinstance(given["graph"], Graph) else load_graph(given["graph"])
    cluster = given["cluster"] if isinstance(given["cluster"], Cluster) else load_cluster(given["cluster"])
    if "microbatches" in given:
        if not is_count(given["microbatches"]):
            raise LaplacerError(f"microbatches = {given['microbatches']!r}. Give a whole number from 1.")
        graph = graph.whole.split_batch(given["microbatches"])
    return build_cost_model(given.get("cost_model", "stream"), graph, cluster)


def _refuse_beside(source: str, given: dict[str, Any], settled: Iterable[str]) -> None:
    for name in settled:
        if name in given:
            raise LaplacerError(f"`{source}` already settles `{name}`. Leave one of them out.")
