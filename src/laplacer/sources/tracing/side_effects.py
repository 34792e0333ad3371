"""What a traced call did to the Python objects around the model, which a plan cannot do again."""

import functools
import gc
import io
import random
import weakref
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from contextlib import AbstractContextManager
from enum import IntEnum
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from laplacer.sources.tracing.attribute_reads import Reads, noting_reads, read_part
from laplacer.sources.tracing.python_objects import (
    ATOMS,
    MISSING,
    contents,
    is_installed,
    is_record,
    restore,
    summary,
)
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.torch_internals import MODULES, PARAMETERS, TABLES, FakeTensor, global_hooks

_OWN_TO_MODULES = frozenset(vars(torch.nn.Module())) - {"training"}  # the tables of weights and hooks
_CACHE = type(functools.cache(len))  # its entries can be seen only by the garbage collector
_CHANGES = (
    "`forward` changes {}, which a placed model does not do. "
    "If it matters, make it a buffer or change it between steps."
)
_KEEPS = (
    "`forward` or a hook keeps a tensor in {}. A placed model runs Python code only while tracing, "
    "so nothing is kept there. If you need the tensor, return it."
)
_DRAWS = (
    "`forward` draws from Python's or NumPy's generator, and a placed model repeats that one "
    "draw at every step. If it matters, draw with torch."
)


class _Owner(IntEnum):
    MODEL = 0  # a change is undone
    USER = 1  # such as a hook's list
    LIBRARY = 2


class _Held(NamedTuple):
    name: str
    item: Any
    owner: _Owner
    is_users_code: bool  # a library's modules and objects may keep notes that change no result
    contents: dict[Any, Any] | None


class SideEffects:
    """Watches the objects that a call can reach."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._roots = [model, *(hook for table in global_hooks() for hook in table.values())]
        self._held = {id(held.item): held for held in _walk(self._roots)}
        self._summaries = {key: summary(held.item) for key, held in self._held.items()}
        self._generators = _python_generators()

    def noting_reads(self) -> AbstractContextManager[Reads]:
        return noting_reads(held.item for held in self._held.values() if held.contents is not None)

    def undo(self, recorder: Recorder, reads: Reads) -> list[str]:
        """Leave the model as it was, and no fake tensor anywhere. Returns what the user should know."""
        written = {id(value.constant) for op in recorder.ops for value in op.changes if not value.names}
        weights, reached = set(map(id, recorder.stand_ins.values())), self._reached(reads)
        changed, kept = list[str](), list[str]()
        for key, held in self._held.items():
            if key in written or (key in reached and self._has_moved_on(held)):
                changed.append(held.name)
            if type(held.item) is _CACHE and self._fakes_in(gc.get_referents(held.item)):
                held.item.cache_clear()
            differences = list(_differences(held))
            fakes = [self._fakes_in(new) for _, _, new in differences]
            if not differences or not (key in reached or any(fakes)):  # else it was another thread's doing
                continue
            for (name, old, _), own_fakes in zip(differences, fakes, strict=True):
                if name and isinstance(old, torch.Tensor) and old in recorder.met:
                    changed.append(name)
                elif name and own_fakes - weights:
                    kept.append(name)
                elif name and not own_fakes and _is_news(held, old):
                    changed.append(name)
            if any(fakes) or held.owner == _Owner.MODEL:
                restore(held.item, held.contents or {})
        caveats = [
            text.format(_listed(names)) for text, names in ((_CHANGES, changed), (_KEEPS, kept)) if names
        ]
        return caveats if self._generators == _python_generators() else [*caveats, _DRAWS]

    def _reached(self, reads: Reads) -> set[int]:
        reached, pending = set(), list(self._roots)
        while pending:
            item = pending.pop()
            if id(item) in self._held and id(item) not in reached:
                reached.add(id(item))
                inside = self._held[id(item)].contents or {}
                pending += [inside.get("__class__"), *read_part(item, inside, reads).values()]
        return reached

    def _has_moved_on(self, held: _Held) -> bool:
        """Whether an object's hidden state has changed.

        An iterator does not show it, so it is taken to have.
        """
        is_iterator = hasattr(type(held.item), "__next__") and not issubclass(type(held.item), io.IOBase)
        is_hidden = is_iterator and held.contents is None and held.is_users_code
        return is_hidden or self._summaries[id(held.item)] != summary(held.item)

    def _fakes_in(self, item: Any) -> set[int]:
        return {id(held.item) for held in _walk([item], self._held) if type(held.item) is FakeTensor}


def _is_news(held: _Held, old: Any) -> bool:
    is_count = isinstance(old, Number) and held.owner != _Owner.LIBRARY
    return is_count or (held.is_users_code and held.owner != _Owner.LIBRARY)


def _differences(held: _Held) -> Iterator[tuple[str, Any, Any]]:
    """Each change to an object: a name, the old value and the new.

    The name is empty unless worth a warning.
    """
    before, now = held.contents or {}, contents(held.item) or {}
    is_function, is_module = type(held.item) is FunctionType, issubclass(type(held.item), torch.nn.Module)
    is_hook_table = held.name.endswith("_hooks") and type(held.item) is OrderedDict
    for key in before if is_function else before | now:  # an import inside a function adds to its variables
        old, new = before.get(key, MISSING), now.get(key, MISSING)
        if _is_same(old, new):
            continue
        if is_hook_table:  # libraries add hooks of their own, and the user's may remove itself
            yield "a module's hooks" if new is MISSING else "", 0, new
        elif not (is_module and _is_remade(held.item, key)):
            yield _name(held, key), old, new
        else:
            yield "", old, new
            filled = [name for name in new if old.get(name) is None] if key in TABLES else []
            yield from ((_name(held, name), None, new[name]) for name in filled if new[name] is not None)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(new) in (tuple, torch.Size):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(new) in ATOMS and old == new


def _is_remade(module: torch.nn.Module, key: str) -> bool:
    """Whether a module sets this attribute anew at each call, as weight norm and pruning do the weight."""
    return key in _OWN_TO_MODULES or not {f"{key}_orig", f"{key}_g"}.isdisjoint(getattr(module, PARAMETERS))


def _walk(roots: list[Any], skipped: Container[int] = ()) -> Iterator[_Held]:
    """All objects that the roots reach, nearest first, so that each goes by its plainest name."""
    queue, seen = [("", root, _Owner.MODEL, True) for root in roots], set()
    for name, item, owner, is_users_code in queue:
        if (kind := type(item)) in ATOMS or id(item) in seen or id(item) in skipped:
            continue
        seen.add(id(item))
        if is_module := issubclass(kind, torch.nn.Module):
            owner, is_users_code = _Owner.MODEL, not is_installed(kind.__module__)
        elif kind is FunctionType:
            owner, is_users_code = _Owner.USER, not is_installed(item.__globals__.get("__name__"))
        elif not (issubclass(kind, torch.Tensor | type) or kind in weakref.ProxyTypes or is_record(kind)):
            owner = _Owner.LIBRARY
        elif callable(item):
            owner = max(owner, _Owner.USER)
        is_users_code |= not is_installed(kind.__module__)
        yield (held := _Held(name, item, owner, is_users_code, contents(item)))
        children = [*(getattr(item, MODULES).items() if is_module else ()), *(held.contents or {}).items()]
        queue += [
            (_name(held, key), child, owner, is_users_code)
            for key, child in children
            if type(child) not in ATOMS
        ]


def _name(held: _Held, key: Any) -> str:
    kind = type(held.item)
    if issubclass(kind, dict | list | tuple | set) or not isinstance(key, str):
        return held.name
    return key if kind is FunctionType else f"{held.name}.{key}".strip(".")


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _python_generators() -> Hashable:
    return random.getstate(), summary(np.random.mtrand._rand)
