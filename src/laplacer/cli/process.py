"""What the command line does only if the process is its own, and not a program's that calls `main`."""

import atexit
import gc
import logging
import math
import os
import sys
import time
from pathlib import Path

from laplacer.cli.terminal import tell

_SECONDS_BETWEEN_NOTES = 4


def set_up_process() -> None:
    _spare_the_collector()
    compilations = logging.getLogger("laplacer.jit.compilations")
    compilations.setLevel(logging.INFO)
    compilations.addHandler(_CompilationNotes())
    compilations.propagate = False


def _spare_the_collector() -> None:
    """Keep Python's garbage collector off the million objects that imports make, which stay to the end.

    It would walk them again and again while they are imported, and once more at exit.
    """
    modules = 0

    def freeze_new_imports(phase: str, _: object) -> None:
        nonlocal modules
        if phase == "stop" and modules != len(sys.modules):
            modules = len(sys.modules)
            gc.freeze()

    gc.callbacks.append(freeze_new_imports)
    atexit.register(_before_exit)


def _before_exit() -> None:
    """Skip Python's last collection, unless something depends on it.

    A file that the user's module left open is flushed only when it is collected. A library made with
    nanobind, such as Triton, prints pages about objects that were not.
    """
    gc.callbacks.clear()
    if _has_imported_user_code() or any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        gc.unfreeze()
    else:
        gc.freeze()


def _has_imported_user_code() -> bool:
    """Whether any module comes from outside Python's installation and laplacer itself."""
    installed = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    prefixes = tuple(folder + os.sep for folder in installed)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(isinstance(file, str) and not file.startswith(prefixes) for file in files)


class _CompilationNotes(logging.Handler):
    """A line now and then, for as long as kernels are compiled."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self.told_at = 0, -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1
        if self.count == 1:
            tell("laplacer: compiling kernels, which later runs reuse. The budget does not count this time.")
        elif time.monotonic() - self.told_at >= _SECONDS_BETWEEN_NOTES:
            tell(f"laplacer: {record.getMessage()} (kernel {self.count})")
        else:
            return
        self.told_at = time.monotonic()
