"""Preparing the next mini-batch while this one computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")
Prepared = TypeVar("Prepared")


def prefetch(
    batches: Iterable[Batch], prepare: Callable[[Batch], Prepared]
) -> Iterator[tuple[Batch, Prepared]]:
    """Yield `(batch, prepare(batch))` in order, while a thread loads and prepares the next one.

    An error in that thread is raised at its batch's turn. `batches` is read from the thread, so a loader
    that shuffles needs a `generator` of its own for a seeded run to repeat.
    """
    prepared = ((batch, prepare(batch)) for batch in batches)

    def load() -> tuple[Batch, Prepared] | None:
        return next(prepared, None)

    with ThreadPoolExecutor(1, thread_name_prefix="laplacer-prefetch") as worker:
        ahead = worker.submit(load)
        while (ready := ahead.result()) is not None:
            ahead = worker.submit(load)
            yield ready
