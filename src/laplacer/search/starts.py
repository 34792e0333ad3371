"""Cheap plans to start a search from."""

import numpy as np

from laplacer.cost.tables import Index, index
from laplacer.search.tracker import Search


def on_one_device(search: Search) -> Index:
    """Everything on the fastest device that can hold it, but for groups that may not be there."""
    model = search.model
    zeros = np.zeros((1, model.graph.num_groups), np.int32)
    shortfall = np.maximum(model.peak_memory(zeros)[0, 0] - model.cluster.memory, 0)
    preference = np.lexsort((model._total_seconds, shortfall, (~model.tables.allowed).sum(axis=0)))
    return index(preference[model.tables.allowed[:, preference].argmax(axis=1)])


def random_assignments(search: Search, count: int) -> Index:
    """Each group on one of its allowed devices, all equally likely."""
    allowed = search.model.tables.allowed
    if allowed.all():
        return search.rng.integers(allowed.shape[1], size=(count, len(allowed)), dtype=np.uint32)
    choices = np.argsort(~allowed, axis=1, kind="stable")
    picks = search.rng.integers(allowed.sum(axis=1), size=(count, len(allowed)))
    return index(choices[np.arange(len(allowed)), picks])
