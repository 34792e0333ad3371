"""numba's `njit`, cached on disk where there is a folder to write to."""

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
