"""Cheap plans to start a search from."""

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, index
from laplacer.search.tracker import Search


def on_one_device(evaluator: Evaluator) -> Index:
    """Everything on the fastest device that can hold it, but for groups that may not be there."""
    zeros = np.zeros(evaluator.graph.num_groups, np.int32)
    shortfall = np.maximum(evaluator.peaks_of(zeros)[0] - evaluator.cluster.memory, 0)
    rule_of, allowed = evaluator.tables.rule_of, evaluator.tables.allowed
    preference = np.lexsort((evaluator.total_seconds, shortfall, np.bincount(rule_of) @ ~allowed))
    return index(preference[allowed[:, preference].argmax(axis=1)][rule_of])


def random_assignments(search: Search, count: int) -> Index:
    """Each group on one of its allowed devices, all equally likely."""
    rule_of, allowed = search.evaluator.tables.rule_of, search.evaluator.tables.allowed
    if allowed.all():
        return search.rng.integers(allowed.shape[1], size=(count, len(rule_of)), dtype=np.uint32)
    choices = np.argsort(~allowed, axis=1, kind="stable")
    picks = search.rng.integers(allowed.sum(axis=1)[rule_of], size=(count, len(rule_of)))
    return index(choices[rule_of, picks])
