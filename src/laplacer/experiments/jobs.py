"""What cells, trainings and leaderboard runs share: a limit on threads, and failures as results."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

from laplacer.errors import LaplacerError
from laplacer.problem.hardware import usable_cores


@contextmanager
def on_threads(threads: int | None) -> Iterator[None]:
    """Limit BLAS, OpenMP and torch (if it is loaded), so that equal budgets buy equal work."""
    count = min(threads or 1, usable_cores())
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    with threadpool_limits(count):
        yield


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, LaplacerError) else f"{type(error).__name__}: {error}"


def error_report(error: BaseException) -> dict[str, Any]:
    """What is saved of a job that raised."""
    return {"error": reason_of(error), "traceback": "".join(traceback.format_exception(error))}
