"""The cache of compiled kernels: one file for each kernel and signature, in the folder that numba picks.

A file begins with a checksum of its content and of the kernel's stamp. So one that is damaged, or was
compiled from other source, is never loaded. It is compiled again, and replaced.
"""

import gc
import hashlib
import logging
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from numba import types
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from laplacer.compiler.stamps import note_source, stamp_of

_CHECKSUM_BYTES = 32
_compilations = logging.getLogger("laplacer.jit.compilations")


class CachedDispatcher(CPUDispatcher):
    """What Python calls. It loads or compiles its function for the types of the arguments."""

    stands_alone = False  # whether it needs none of numba's Python and NumPy, which take long to import

    def __init__(self, function: Any, options: dict[str, Any], **more: Any) -> None:
        super().__init__(function, {}, options, **more)
        self._cache = _Cache(function, self.stands_alone)
        note_source(function)

    def compile(self, args: Any) -> Any:
        """Compiling makes millions of objects, which the garbage collector need not walk meanwhile."""
        with global_compiler_lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                return super().compile(args)
            finally:
                if was_collecting:
                    gc.enable()

    def __reduce__(self) -> str:
        """It is pickled by name, as a plain function is."""
        return str(self.py_func.__qualname__)


class _Cache(NullCache):
    def __init__(self, function: Any, stands_alone: bool) -> None:
        self.function, self.stands_alone = function, stands_alone

    @cached_property
    def _files(self) -> Any:
        """Made on first use, so that importing a kernel touches no folder."""
        try:
            return CompileResultCacheImpl(self.function)
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return None

    def _path(self, signature: Any, codegen: Any) -> Path:
        name = f"{Path(self.function.__code__.co_filename).stem}.{self.function.__name__.strip('<>')}"
        key = repr((self.function.__qualname__, _described(signature), codegen.magic_tuple(), sys.version))
        return Path(self._files.locator.get_cache_path(), f"{name}-{_sha256(key.encode()).hex()[:16]}.nbc")

    def _stored(self, signature: Any, codegen: Any) -> bytes | None:
        try:
            stored = self._path(signature, codegen).read_bytes() if self._files else b""
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == _sha256(stamp_of(self.function) + content) else None

    def load_overload(self, signature: Any, context: Any) -> Any:
        """None makes numba compile the kernel."""
        if (content := self._stored(signature, context.codegen())) is None:
            _compilations.info("compiling %s.%s", self.function.__module__, self.function.__qualname__)
            return None
        if self.stands_alone:
            rtsys.initialize(context)
        else:
            context.refresh()
        return self._files.rebuild(context, pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._files:
            _warn_once()
        elif self._files.check_cachable(result):
            content = dumps(self._files.reduce(result))
            checksum = _sha256(stamp_of(self.function) + content)
            _write(self._path(signature, result.codegen), checksum + content)


def _described(kinds: Any) -> Any:
    """The types with the names of their tuples' fields, which a type's own name leaves out."""
    if not isinstance(kinds, tuple | types.BaseTuple):
        return kinds
    return getattr(kinds, "fields", ()), [_described(kind) for kind in kinds]


def _sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _write(path: Path, data: bytes) -> None:
    """Write atomically, since other processes may compile the same kernel. A full disk stops no search."""
    partial = path.with_suffix(f".{uuid.uuid4().hex[:16]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:
        _warn_once()
    finally:
        with suppress(OSError):
            partial.unlink()


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning(
        "laplacer has nowhere to keep its compiled kernels, so every run compiles them again, which can take "
        "half a minute. Set NUMBA_CACHE_DIR to a writable folder."
    )
