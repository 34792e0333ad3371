"""A kernel as Python calls it."""

from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from laplacer.compiler.bundles import by_reference
from laplacer.compiler.cache import CachedDispatcher
from laplacer.compiler.pipeline import KernelCompiler


class Kernel(CachedDispatcher):
    stands_alone = True

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, options, pipeline_class=KernelCompiler)
        self._aliases: set[tuple[Any, ...]] = set()

    def compile(self, args: tuple[Any, ...]) -> Any:
        with global_compiler_lock:
            bundled = tuple(map(by_reference, args))
            entry_point = super().compile(bundled)
            if bundled != args and args not in self._aliases:  # Python goes on calling it with named tuples
                self._insert([kind._code for kind in args], entry_point, False)
                self._aliases.add(args)
        return entry_point
