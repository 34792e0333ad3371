"""How kernels are compiled: by numba, on first use, and cached on disk.

A `kernel` is called from Python. A `step` or a `routine` is a part of kernels.
"""

from collections.abc import Callable
from typing import Any

from laplacer.jit.dispatchers import CachedDispatcher, Kernel
from laplacer.jit.parts import as_part

Function = Callable[..., Any]


def kernel(function: Function) -> Any:
    """Kernels take their scratch arrays as arguments and never allocate, so they count no references."""
    return Kernel(function)


def step(function: Function) -> Any:
    """A part that is copied into each of its callers."""
    return as_part(function, is_inlined=True)


def routine(function: Function) -> Any:
    """A part that is too large for that."""
    return as_part(function, is_inlined=False)


def cached_njit(**options: Any) -> Callable[[Function], Any]:
    """`numba.njit` with the kernels' cache, for a function that allocates or needs other options."""
    return lambda function: CachedDispatcher(function, options)
