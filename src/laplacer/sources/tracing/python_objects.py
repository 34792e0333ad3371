"""Opening the Python objects that `forward` can reach: containers, configs, functions and their variables."""

import array
import contextvars
import ctypes
import dis
import functools
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from laplacer.sources.tracing.torch_internals import accumulation_hooks, gradient_hooks

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
MISSING = object()
_RECORDS = ("types", "argparse", "collections")
_HOLDERS = ("configparser", "multiprocessing", "queue", "threading", "weakref")
_SEQUENCES = (list, tuple, deque, set, frozenset)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_ATTRIBUTES = object()  # the key under which a container, function or tensor has its `__dict__`


class _Names(NamedTuple):
    """The names in a function's code, and in the functions inside it."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    every: tuple[str, ...]


def contents(item: Any) -> dict[Any, Any] | None:
    """What an object holds, one level deep. `None` for one that counts by its identity alone."""
    kind: Any = type(item)
    if (target := _target(item)) is not MISSING:
        return {"": target}
    if kind in _WRAPPERS:
        return {name: getattr(item, name) for name in _WRAPPERS[kind]}
    if (own := _apart_from_attributes(item)) is not None:
        return own | {_ATTRIBUTES: vars(item)} if hasattr(item, "__dict__") else own
    if issubclass(kind, type | types.ModuleType):
        return _members(item)
    if _is_machinery(kind):
        return None
    slots = {name: _read(item, name) for name in _slots(kind)}
    return {"__class__": kind, **getattr(item, "__dict__", {}), **slots}


def _target(item: Any) -> Any:
    """What a proxy, weak reference or context variable points to. `MISSING` for any other object."""
    if type(item) in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return item.__repr__.__self__
        return None
    if type(item) is contextvars.ContextVar:
        return item.get(None)
    return item() if issubclass(type(item), weakref.ref) else MISSING


def _apart_from_attributes(item: Any) -> dict[Any, Any] | None:
    kind = type(item)
    if issubclass(kind, dict):  # past a subclass's own methods, which may load things lazily
        return dict(OrderedDict.items(item) if issubclass(kind, OrderedDict) else dict.items(item))
    if kind is types.MappingProxyType:
        return dict(item)
    if issubclass(kind, _SEQUENCES):
        return dict(enumerate(item))
    if kind is types.FunctionType:
        own = {name: getattr(item, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        return own | {label: _read(place, name) for label, place, name in _variables(item)}
    if issubclass(kind, torch.Tensor):
        return {"hooks": gradient_hooks(item), "later hooks": accumulation_hooks(item)}
    return None


def _members(item: type | types.ModuleType) -> dict[str, Any] | None:
    """The members of one of the user's own classes or modules. `None` for a library's."""
    if is_installed(item.__module__ if isinstance(item, type) else item.__name__):
        return None
    members = {name: member for name, member in vars(item).items() if name[:2] != "__" or callable(member)}
    return members | {"__bases__": item.__bases__} if isinstance(item, type) else members


def summary(item: Any) -> Hashable:
    """The state of an object that keeps it out of sight. `None` for any other."""
    kind = type(item)
    if issubclass(kind, np.ndarray | np.generic):
        return item.dtype, item.shape, hash(item.tobytes())
    if issubclass(kind, bytearray | array.array | ctypes._SimpleCData | ctypes.Array):
        return kind, hash(bytes(item))
    if kind is np.random.Generator:
        return repr(item.bit_generator.state)
    if kind is np.random.RandomState:
        return hash(item.get_state()[1].tobytes()), item.get_state()[2:]
    return hash(item.getstate()) if kind is random.Random else None


def restore(item: Any, saved: dict[Any, Any]) -> None:
    """Put back what `contents` gave. An object that only points to others stays as it is."""
    own = {key: value for key, value in saved.items() if key is not _ATTRIBUTES}
    if _target(item) is not MISSING or isinstance(item, torch.Tensor | types.MappingProxyType):
        return
    if isinstance(item, dict):
        item.clear()
        for key, value in own.items():  # a Counter's `update` would add
            item[key] = value
    elif isinstance(item, list | deque | set):
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(own.values())
    elif isinstance(item, types.FunctionType):
        for label, place, name in _variables(item):
            if label in own and own[label] is not _read(place, name):
                _write(place, name, own[label])
    else:
        now = contents(item) or {}
        for name in [name for name in now | own if now.get(name, MISSING) is not own.get(name, MISSING)]:
            is_field = not isinstance(item, type) and name not in _slots(item.__class__)
            _write(vars(item) if is_field else item, name, own.get(name, MISSING))


@functools.cache
def is_installed(module: str | None) -> bool:
    """Whether that module is a library's, and not the user's own code."""
    package = str(module).partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_library = package in sys.stdlib_module_names or package in ("laplacer", "torch")
    is_in_site = "site-packages" in folders or "dist-packages" in folders
    return package != "__main__" and (is_library or is_in_site)


def is_record(kind: type) -> bool:
    """Whether its objects change only when the user's code changes them."""
    return not is_installed(kind.__module__) or kind.__module__ in ("builtins", "functools", *_RECORDS)


@functools.cache
def _is_machinery(kind: type) -> bool:
    """Whether it is a class such as a file, lock or logger, which changes often and decides no op."""
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if issubclass(kind, torch.nn.Module | threading.local):
        return module.startswith("laplacer.runtime")
    is_standard = package in sys.stdlib_module_names and package not in ("__main__", *_RECORDS, *_HOLDERS)
    is_hidden = issubclass(kind, ctypes._SimpleCData | ctypes.Array) or module.startswith("torch._")
    return is_standard or is_hidden or package in ("laplacer", "numpy") or module == "torch"


@functools.cache
def _slots(kind: type) -> tuple[str, ...]:
    members = (pair for base in kind.__mro__[:-1] for pair in vars(base).items() if pair[0][:2] != "__")
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any, str]]:
    """The variables that a function closes over or names: a label, the cell or namespace, and the name."""
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell, "cell_contents"
    names = _names(code)
    if is_installed(namespace.get("__name__")):  # a library's switches count, but not all that it calls
        yield from ((n, namespace, n) for n in names.globals if type(namespace.get(n, MISSING)) in ATOMS)
        return
    imports = [full for name in names.imports for full in (name, f"{namespace.get('__package__')}.{name}")]
    pending = [(name, namespace, name) for name in names.globals] + [(n, sys.modules, n) for n in imports]
    opened = set()
    while pending:
        label, place, name = pending.pop()
        value = place.get(name)
        if type(value) is not types.ModuleType:
            yield from [] if place is sys.modules else [(label, place, name)]
        elif value not in opened and not is_installed(value.__name__):
            opened.add(value)
            pending += [(f"{label}.{each}", vars(value), each) for each in names.every]


@functools.cache
def _names(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    own = _Names(
        tuple(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        tuple(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        code.co_names,
    )
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return _Names(*(tuple(dict.fromkeys(sum(parts, ()))) for parts in zip(own, *inner, strict=True)))


def _read(place: Any, name: str) -> Any:
    if isinstance(place, dict):
        return place.get(name, MISSING)
    with suppress(AttributeError, ValueError):  # an empty slot or cell
        return object.__getattribute__(place, name)
    return MISSING


def _write(place: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(place, type) else object  # past the checks of a frozen class
    if isinstance(place, dict) and value is MISSING:
        place.pop(name, None)
    elif isinstance(place, dict):
        place[name] = value
    elif value is MISSING:
        base.__delattr__(place, name)
    else:
        base.__setattr__(place, name, value)
