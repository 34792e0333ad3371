"""What Python calls: numba's dispatcher, which compiles a function for the types of its arguments."""

from typing import Any

from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from laplacer.jit.bundles import by_reference
from laplacer.jit.cache import KernelCache
from laplacer.jit.libraries import KernelCompiler
from laplacer.jit.parts import OPTIONS
from laplacer.jit.stamps import note_source


class CachedDispatcher(CPUDispatcher):
    def __init__(self, function: Any, options: dict[str, Any], compiler: Any = Compiler) -> None:
        super().__init__(function, {}, {"nopython": True, **options}, pipeline_class=compiler)
        self._cache = KernelCache(function, stands_alone=compiler is KernelCompiler)
        note_source(function)

    def __reduce__(self) -> str:
        """By name, as a plain function is."""
        return str(self.py_func.__qualname__)


class Kernel(CachedDispatcher):
    def __init__(self, function: Any) -> None:
        super().__init__(function, OPTIONS | {"nogil": True}, KernelCompiler)
        self._aliases: set[tuple[Any, ...]] = set()

    @global_compiler_lock
    def compile(self, args: tuple[Any, ...]) -> Any:
        bundled = tuple(map(by_reference, args))
        entry_point = super().compile(bundled)
        if bundled != args and args not in self._aliases:  # Python goes on calling it with named tuples
            self._insert([kind._code for kind in args], entry_point, False)
            self._aliases.add(args)
        return entry_point
