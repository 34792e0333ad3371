"""Calling the methods of a cost model from outside, and checking what they return."""

import math
import reprlib
from numbers import Real
from typing import Any

import numpy as np

from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Floats, as_given, floats

_WANTED = {
    "step_times": "a time, 0 or more, for each row",
    "fits": "a bool for each row",
    "peak_memory": "bytes, 0 or more, for each row and device",
    "loads": "a time, 0 or more, for each row and device",
    "op_seconds": "a finite time, 0 or more, for each op and device",
}


def ask(
    scorer: object, method: str, assignments: Index, orders: Index, row_shape: tuple[int, ...] = ()
) -> Floats:
    """`orders` has one row for each assignment, or one for all. Public methods take one at a time."""
    batches = np.split(assignments.astype(np.int64), len(orders))
    answers = [
        checked(scorer, method, _call(scorer, method, rows, order.astype(np.int64)), len(rows), *row_shape)
        for rows, order in zip(batches, orders, strict=True)
    ]
    return np.concatenate(answers)


def _call(scorer: object, method: str, rows: np.ndarray, order: np.ndarray) -> Any:
    try:
        return getattr(scorer, method)(rows, order)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the method
            raise
        raise LaplacerError(
            f"{type(scorer).__name__}.{method} cannot take assignments and an order ({error}). "
            f"Define it as {method}(self, assignments, order=None)."
        ) from None


def checked(scorer: object, member: str, given: Any, *shape: int) -> Floats:
    answer = as_given(given)
    is_numbers = answer.shape == shape and answer.dtype.kind in "biuf"
    if not (is_numbers and (answer >= 0).all() and (member != "op_seconds" or np.isfinite(answer).all())):
        raise LaplacerError(
            f"{type(scorer).__name__}.{member} returned {reprlib.repr(answer.tolist())} for {shape[0]} rows. "
            f"Return {_WANTED[member]}."
        )
    return floats(answer)


def checked_bound(scorer: object, bound: object) -> float:
    if not (isinstance(bound, Real) and 0 <= float(bound) < math.inf):
        raise LaplacerError(
            f"{type(scorer).__name__}.lower_bound returned {bound!r}. Return a time, 0 or more."
        )
    return float(bound)
