"""How kernels are compiled: by numba, on first use, and cached on disk.

A `kernel` is called from Python. A `step` or a `routine` is a part of kernels. They take their scratch arrays
as arguments and never allocate, so they count no references, which would cost more than their work.

`compiler/` compiles them in under a third of numba's usual time, to code as fast. It builds on
numba's internals, so a release that it was not tried with compiles them the usual way.
"""

from collections.abc import Callable
from typing import Any

import numba

from laplacer.compiler.cache import CachedDispatcher
from laplacer.compiler.stamps import note_source

Function = Callable[..., Any]

TRIED_RELEASES = [(0, 68)]
_IS_TRIED = numba.version_info.short in TRIED_RELEASES and not numba.config.DISABLE_JIT
_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

if _IS_TRIED:
    from laplacer.compiler.kernels import Kernel
    from laplacer.compiler.parts import as_part


def cached_njit(**options: Any) -> Callable[[Function], Any]:
    """`numba.njit` with the kernels' cache, for a function that allocates. It can call no step or routine."""
    options = {"nopython": True, **options}
    return lambda function: function if numba.config.DISABLE_JIT else CachedDispatcher(function, options)


def kernel(function: Function) -> Any:
    options = _OPTIONS | {"nogil": True}
    return Kernel(function, options) if _IS_TRIED else cached_njit(**options)(function)


def step(function: Function) -> Any:
    """A part that is copied into each of its callers."""
    return _part(function, forceinline=True)


def routine(function: Function) -> Any:
    """A part that is too large to be copied into each caller, and so is called."""
    return _part(function, forceinline=False)


def _part(function: Function, **options: Any) -> Any:
    note_source(function)
    options |= _OPTIONS | {"no_cpython_wrapper": True}
    return as_part(function, options) if _IS_TRIED else numba.jit(**options)(function)
