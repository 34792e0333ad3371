"""How kernels are compiled: by numba, and cached on disk where there is a folder to write to."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numba


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            _warn_once()
            return numba.njit(**options)(function)

    return decorate


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning(
        "laplacer has nowhere to keep its compiled kernels, so every run compiles them again, which can take "
        "a minute. Set NUMBA_CACHE_DIR to a writable folder."
    )


# Kernels take their scratch arrays as arguments and never allocate. That lets numba drop
# reference counting (`_nrt`), which otherwise costs more than the work on a tuple of arrays.
kernel: Callable[[Callable[..., Any]], Any] = cached_njit(nogil=True, error_model="numpy", _nrt=False)
# A part of other kernels: never called from Python, so it needs no wrapper and no cache entry.
step: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
# The same, for a part too large to copy into each of its callers.
routine: Callable[[Callable[..., Any]], Any] = numba.njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
