"""Letting a method that chooses only devices have a good order too."""

from collections.abc import Iterator
from contextlib import contextmanager

from laplacer.search.annealing.loop import cool
from laplacer.search.annealing.stream import StreamAnnealer
from laplacer.search.pipeline import ending_with_schedules, score_partition
from laplacer.search.tracker import Search

_ORDER_SHARE = 0.15  # of the budget


@contextmanager
def ending_with_orders(search: Search, reorder: bool) -> Iterator[None]:
    """With `reorder`, the last of the budget anneals the order of the best plan, and moves no group."""
    if not (reorder and search.evaluator.uses_order):
        with ending_with_schedules(search):
            yield
        return
    with search.share(1 - _ORDER_SHARE):
        yield
    if not (search.exhausted or search.solved):
        score_partition(search, search.incumbent.assignment)
    if search.evaluator.rule == "stream" and not (search.exhausted or search.solved):
        cool(search, StreamAnnealer(search, search.incumbent, keeps_devices=True), search.incumbent)
