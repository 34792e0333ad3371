"""A stamp of all the source that goes into a kernel. numba's own covers only the kernel's file."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np


@cache
def _digest(path: str) -> str:
    """The checksum of the file as it was first seen, which is how it was imported."""
    with suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""


_COMPILER = [sys.version, numba.__version__, llvmlite.__version__, np.__version__, numba.config.BOUNDSCHECK]
_FOLDER = Path(__file__).parent
_COMPILER += [_digest(str(path)) for path in (_FOLDER.with_name("jit.py"), *sorted(_FOLDER.glob("*.py")))]


def note_source(function: Any) -> None:
    """Call it as the function is defined. Its file may be replaced before it is first compiled."""
    _digest(function.__code__.co_filename)


def stamp_of(function: FunctionType) -> bytes:
    """A checksum of the files of all functions that this one reaches, and of the constants that they read."""
    facts, reached = list(_COMPILER), [function]
    for caller in reached:
        facts.append(_digest(caller.__code__.co_filename))
        for value in _values_read(caller):
            if isinstance(value, int | float | str | tuple | np.generic):
                facts.append(repr(value))
            elif isinstance(value, np.ndarray):
                facts.append(repr(value.tolist()))
            elif callable(value) and _is_own(callee := inspect.unwrap(value)) and callee not in reached:
                reached.append(callee)
    return hashlib.sha256(repr(facts).encode()).digest()


def _is_own(function: Any) -> bool:
    """Whether its source goes into the stamp. For numba's and NumPy's functions, their version does."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return isinstance(function, FunctionType) and package not in ("numba", "numpy", "llvmlite")


def _values_read(function: FunctionType) -> Iterator[Any]:
    """Its closure, its defaults, and whatever its names mean in its module or in a module that it names."""
    names = list(_names(function.__code__))
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        yield value
        if isinstance(value, ModuleType):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
