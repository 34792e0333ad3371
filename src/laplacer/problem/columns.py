"""Checking one column of a graph, and making it a read-only array."""

import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.errors import LaplacerError
from laplacer.problem.units import LARGEST


def bad_amount(op: str, column: str, value: object) -> LaplacerError:
    return LaplacerError(
        f"op {op!r} has {column} = {reprlib.repr(value)}. Give a finite number, 0 or more, up to {LARGEST:g}."
    )


def device_number(op: str, device: object) -> int:
    if isinstance(device, bool) or not isinstance(device, Integral) or not 0 <= int(device) < 2**31:
        raise LaplacerError(
            f"op {op!r} has a pin or bar on {reprlib.repr(device)}. Give a device's number, from 0."
        )
    return int(device)


def as_tuple(devices: Any) -> tuple[Any, ...]:
    return tuple(devices) if np.iterable(devices) and not isinstance(devices, str) else (devices,)


def text_column(column: str, values: Iterable[str]) -> tuple[str, ...]:
    texts = tuple(values)
    if not all(issubclass(kind, str) for kind in set(map(type, texts))):
        row = next(row for row, text in enumerate(texts) if not isinstance(text, str))
        raise LaplacerError(f"{column}[{row}] is {reprlib.repr(texts[row])}. Give text.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        text = next(text for text in texts if text.encode(errors="replace").decode() != text)
        raise LaplacerError(f"{column} holds {text!r}, which is not Unicode text. Rename it.") from None
    return texts


def check_length(column: str, length: int, expected: int) -> None:
    if length != expected:
        raise LaplacerError(f"{column} has {length} entries. It needs {expected}.")


def frozen_column(column: str, values: ArrayLike, dtype: type, length: int, default: Any = None) -> Any:
    try:
        array: Any = np.array(values, dtype=dtype).ravel()
    except (TypeError, ValueError, OverflowError):
        raise LaplacerError(
            f"{column} = {reprlib.repr(values)}. Give one {dtype.__name__} for each row."
        ) from None
    if not len(array) and default is not None:
        array = np.full(length, default, dtype=dtype)
    check_length(column, len(array), length)
    array.flags.writeable = False
    return array


def index_column(column: str, values: ArrayLike, length: int, limit: int, first: int = 0) -> Any:
    array = np.ravel(values)
    if (bad := ~((array >= first) & (array < limit))).any():
        raise LaplacerError(f"{column}[{bad.argmax()}] is {array[bad.argmax()]}. Use {first} to {limit - 1}.")
    return frozen_column(column, array, np.int32, length)


def is_given(values: Any, length: int) -> bool:
    """Whether an optional column was given for this graph.

    An empty one was not. Nor was a read-only one of another length: `dataclasses.replace` passes on the old
    graph's columns, although the ops or tensors that they described may have been replaced.
    """
    if isinstance(values, np.ndarray) and not values.flags.writeable:
        return values.size == length
    return not isinstance(values, list | tuple) or len(values) > 0
