"""Opening the Python objects that `forward` can reach: containers, configs, functions and their variables."""

import array
import dis
import functools
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
MISSING = object()
_RECORDS = ("types", "argparse", "collections")  # the rest of the standard library is machinery
_SEQUENCES = (list, tuple, deque, set, frozenset)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def contents(item: Any) -> dict[Any, Any] | None:
    """What an object holds, one level deep. `None` for one that counts by its identity alone."""
    kind: Any = type(item)
    if isinstance(item, dict):
        return dict(item)
    if isinstance(item, _SEQUENCES):
        return dict(enumerate(item))
    if kind is types.FunctionType:
        own = {name: getattr(item, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
        return own | vars(item) | {label: _read(place, name) for label, place, name in _variables(item)}
    if kind in _WRAPPERS:
        return {name: getattr(item, name) for name in _WRAPPERS[kind]}
    if isinstance(item, type):
        return None if is_installed(item.__module__) else _of_class(item)
    if kind is types.ModuleType and not is_installed(item.__name__):  # settings kept in a file of Python
        return {
            name: value
            for name, value in vars(item).items()
            if type(value) in (*ATOMS, dict, *_SEQUENCES) and name[:2] != "__"
        }
    if isinstance(item, torch.Tensor):
        return {"hooks": item._backward_hooks, "later hooks": item._post_accumulate_grad_hooks}
    if _is_machinery(kind):
        return None
    slots = {name: _read(item, name) for name in _slots(kind)}
    return {"__class__": kind, **getattr(item, "__dict__", {}), **slots}


def summary(item: Any) -> Hashable:
    """The state of an object that keeps it out of sight. `None` for any other."""
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype, item.shape, hash(item.tobytes())
    if isinstance(item, bytearray | array.array | itertools.count):
        return repr(item)
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return hash(item.get_state()[1].tobytes()), item.get_state()[2:]  # type: ignore[index]
    return hash(item.getstate()) if type(item) is random.Random else None


def restore(item: Any, saved: dict[Any, Any]) -> None:
    """Put back what `contents` gave."""
    if isinstance(item, dict | set):
        item.clear()
        item.update(saved if isinstance(item, dict) else saved.values())
    elif isinstance(item, list | deque):
        item.clear()
        item.extend(saved.values())
    elif isinstance(item, types.FunctionType):
        for label, place, name in _variables(item):
            _write(place, name, saved.get(label, MISSING))
    elif not isinstance(item, torch.Tensor):
        now = contents(item) or {}
        for name in [name for name in now | saved if now.get(name, MISSING) is not saved.get(name, MISSING)]:
            is_field = not isinstance(item, type) and name not in _slots(item.__class__)
            _write(vars(item) if is_field else item, name, saved.get(name, MISSING))


@functools.cache
def is_installed(module: str | None) -> bool:
    """Whether that module is a library's, and not the user's own code."""
    package = str(module).partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_library = package in sys.stdlib_module_names or package in ("laplacer", "torch")
    return package != "__main__" and (
        is_library or not {"site-packages", "dist-packages"}.isdisjoint(folders)
    )


def is_record(kind: type) -> bool:
    """Whether its objects change only when the user's code changes them."""
    return not is_installed(kind.__module__) or kind.__module__ in ("builtins", "functools", *_RECORDS)


@functools.cache
def _is_machinery(kind: type) -> bool:
    """Files, locks, loggers and compilers change all the time, and decide no op."""
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if issubclass(kind, torch.nn.Module):
        return package == "laplacer" and module.startswith("laplacer.runtime")
    is_standard = package in sys.stdlib_module_names and package not in _RECORDS
    return (
        is_standard or package in ("laplacer", "numpy") or module.startswith("torch._") or module == "torch"
    )


@functools.cache
def _slots(kind: type) -> tuple[str, ...]:
    members = ((name, member) for base in kind.__mro__[:-1] for name, member in vars(base).items())
    return tuple(
        name
        for name, member in members
        if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"
    )


def _of_class(kind: type) -> dict[str, Any]:
    members = {name: member for name, member in vars(kind).items() if name[:2] != "__" or callable(member)}
    return members | {"__bases__": kind.__bases__}


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any, str]]:
    """Those that it closes over or names: each one's label, the cell or namespace, and its name there."""
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell, "cell_contents"
    names, attributes = _names(code)
    if is_installed(namespace.get("__name__")):  # a library's switches count, but not all the code it calls
        yield from ((name, namespace, name) for name in names if type(namespace.get(name, MISSING)) in ATOMS)
        return
    pending, seen = [(name, namespace, name) for name in names], set()
    while pending:
        yield (variable := pending.pop())
        module = _read(*variable[1:])
        if isinstance(module, types.ModuleType) and module not in seen and not is_installed(module.__name__):
            seen.add(module)
            pending += [(f"{variable[0]}.{name}", vars(module), name) for name in attributes]


@functools.cache
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code uses, and every name in it, with those of the functions inside."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    every = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names, every = [*names, *_names(inner)[0]], [*every, *_names(inner)[1]]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(every))


def _read(place: Any, name: str) -> Any:
    if isinstance(place, dict):
        return place.get(name, MISSING)
    with suppress(AttributeError, ValueError):  # an empty slot or cell
        return object.__getattribute__(place, name)
    return MISSING


def _write(place: Any, name: str, value: Any) -> None:
    if isinstance(place, dict):
        place.pop(name, None) if value is MISSING else place.update({name: value})
        return
    base: Any = type if isinstance(place, type) else object  # past the checks of a frozen class
    base.__delattr__(place, name) if value is MISSING else base.__setattr__(place, name, value)
