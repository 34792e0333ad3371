"""From a predicted device for each node to a plan."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost import Simulator
from laplacer.cost.arguments import checked_rows
from laplacer.datasets.problems import Problem
from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.arrays import Ints, as_given
from laplacer.problem.files import located
from laplacer.search import Search
from laplacer.search.pipeline import score_schedules
from laplacer.search.scheduling.dispatch import critical_first_order

_MOST_ORDERS = 100  # more than the rules ever offer


def plan_from_nodes(
    problem: Problem, group_of_node: Ints, devices: ArrayLike, order: ArrayLike | None
) -> Plan:
    model, given = Simulator(problem.graph, problem.cluster), as_given(devices)
    with located(problem.name):
        if given.shape != group_of_node.shape or given.dtype.kind not in "iu":
            raise LaplacerError(
                f"devices has shape {given.shape} and type {given.dtype}. Give a whole number for each of "
                f"the {len(group_of_node)} nodes, such as logits[:, :num_devices].argmax(dim=1)."
            )
        if (unknown := (given < 0) | (given >= problem.cluster.num_devices)).any():
            raise LaplacerError(
                f"node {unknown.argmax()} is on device {given[unknown.argmax()]}. "
                f"Use 0 to {problem.cluster.num_devices - 1}."
            )
        first_nodes = np.unique(group_of_node, return_index=True)[1]
        (assignment,) = checked_rows(model.graph, model.cluster, given[first_nodes][None])
        if order is None:
            search = Search(model, 0, None, _MOST_ORDERS)
            score_schedules(search, assignment)
            search.score(assignment, critical_first_order(search.evaluator, assignment))
            order = search.incumbent.order
        return replace(model.plan(assignment, order), lower_bound=problem.lower_bound)
