"""Which attributes of which objects a call reads. A trainer holds much that `forward` never sees."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch

from laplacer.sources.tracing.torch_internals import TABLES

EVERY = "__dict__"  # whoever reads this has read them all
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # in a class's `__flags__`

Reads = dict[int, dict[str, None]]  # names, by the identity of each object that was watched


@contextmanager
def noting_reads(objects: Iterable[Any]) -> Iterator[Reads]:
    """Watches those of the objects whose classes are written in Python."""
    watched = [item for item in objects if _can_be_watched(type(item))]
    reads: Reads = {id(item): {} for item in watched}

    def noting(original: Any) -> Any:
        def read(item: Any, name: str) -> Any:
            if (names := reads.get(id(item))) is not None:
                reader = sys._getframe(1).f_globals.get("__name__", "") if name == EVERY else ""
                if not reader.startswith(("torch.", "laplacer.")):
                    names[name] = None
            return original(item, name)

        return read

    originals = {kind: kind.__getattribute__ for kind in map(type, watched)}
    with ExitStack() as stack:
        for kind, original in originals.items():
            if "__getattribute__" in vars(kind):
                stack.callback(type.__setattr__, kind, "__getattribute__", vars(kind)["__getattribute__"])
            else:
                stack.callback(type.__delattr__, kind, "__getattribute__")
            type.__setattr__(kind, "__getattribute__", noting(original))
        yield reads


def read_part(item: Any, inside: dict[Any, Any], reads: Reads) -> dict[Any, Any]:
    """What was read of an object's contents: all of them, if it was not watched."""
    names = reads.get(id(item))
    if names is None or EVERY in names:
        return inside
    tables = TABLES if isinstance(item, torch.nn.Module) else ()
    return {name: inside[name] for name in (*tables, *names) if name in inside}


def _can_be_watched(kind: type) -> bool:
    """Containers are read without attributes, and tensors are followed op by op."""
    is_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & IMMUTABLE_TYPE
    has_python_bases = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    return bool(is_python and has_python_bases) and not issubclass(kind, Enum | torch.Tensor)
