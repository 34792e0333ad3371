"""A quick test that a model is untouched: each place that a trace depends on still holds the same object.

It runs at every step, so its loops are all inside `map`. Where it fails, the fingerprint decides.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, MappingProxyType
from typing import Any

import torch

from laplacer.sources.tracing.attribute_reads import EVERY
from laplacer.sources.tracing.python_objects import MISSING, contents, summary
from laplacer.sources.tracing.torch_internals import TABLES, TENSOR_HOOKS

Columns = defaultdict[Callable[..., Any], list[list[Any]]]  # a function's arguments, and last its results
_TENSOR_FACTS = attrgetter("shape", "dtype", "device", "requires_grad")
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
_IMMUTABLE_TYPE = 1 << 8  # in a class's `__flags__`


class Snapshot:
    def __init__(self) -> None:
        self._same: Columns = defaultdict(list)  # these must give the same objects again
        self._equal: Columns = defaultdict(list)  # and these equal ones
        self._iterables, self._entries = list[Iterable[Any]](), list[Any]()
        self._opened: list[tuple[Any, dict[Any, Any]]] = []
        self._members = set[Hashable]()

    def holds(self) -> bool:
        for function, columns in self._same.items():
            if not all(map(is_, map(function, *columns[:-1]), columns[-1])):
                return False
        for function, (items, results) in self._equal.items():
            if list(map(function, items)) != results:
                return False
        if not all(map(is_, chain.from_iterable(self._iterables), self._entries)):
            return False
        return all(_has_same_contents(*pair) for pair in self._opened)

    def add_result(self, function: Callable[[Any], Any], item: Any) -> None:
        _note(self._equal, function, item)

    def add_container(self, container: Any) -> None:
        """A dict, list or set, with its order."""
        self.add_result(len, container)
        if container:
            views = [container, container.values()] if isinstance(container, dict) else [container]
            self._iterables += views
            self._entries += chain.from_iterable(views)

    def add_tensor(self, tensor: torch.Tensor) -> None:
        self.add_result(_TENSOR_FACTS, tensor)
        self.add_result(TENSOR_HOOKS, tensor)
        if tensor.layout == torch.strided:
            self.add_result(torch.Tensor.stride, tensor)

    def add_module(self, module: torch.nn.Module, names: Collection[str] | None) -> None:
        """`names` are the attributes that were read, or `None` if that is not known."""
        self._add_attributes(module, names if names is None else {"training", *TABLES, *names})
        for table in TABLES:
            self.add_container(vars(module)[table])

    def add_members(self, kind: type, names: Iterable[str]) -> None:
        for name in () if kind.__flags__ & _IMMUTABLE_TYPE else names:
            if (kind, name) not in self._members:
                self._members.add((kind, name))
                _note(self._same, MappingProxyType.get, vars(kind), name, MISSING)

    def add_closed(self, item: Any) -> None:
        """An object whose contents cannot be seen."""
        if summary(item) is not None:
            self.add_result(summary, item)

    def add_open(self, item: Any, inside: dict[Any, Any], names: Collection[str] | None) -> None:
        """`inside` is all of its contents."""
        kind = type(item)
        if kind in (dict, list, set):
            self.add_container(item)
        elif kind is OrderedDict:
            self.add_container(item)
            _note(self._same, vars, item)
        elif kind is FunctionType and not any("." in str(label) for label in inside if type(label) is str):
            self._add_function(item, inside)
        elif "__class__" in inside and inside.keys() - {"__class__"} == getattr(item, "__dict__", {0: 0}).keys():
            self._add_attributes(item, names)
        elif kind is not tuple and kind is not frozenset:
            self._opened.append((item, inside))

    def _add_attributes(self, item: Any, names: Collection[str] | None) -> None:
        _note(self._same, type, item)
        _note(self._same, vars, item)
        if names is None or EVERY in names:
            self.add_container(vars(item))
        else:
            for name in names:
                _note(self._same, dict.get, vars(item), name, MISSING)

    def _add_function(self, function: FunctionType, inside: dict[Any, Any]) -> None:
        """One that reaches into none of the user's own modules."""
        for name in _FUNCTION_PARTS:
            _note(self._same, getattr, function, name)
        for cell in function.__closure__ or ():
            _note(self._same, _in_cell, cell)
        named = {name for name in function.__code__.co_names if name in function.__globals__}
        for name in named | {label for label in inside if type(label) is str} - {*_FUNCTION_PARTS}:
            _note(self._same, dict.get, function.__globals__, name, MISSING)


def _note(table: Columns, function: Callable[..., Any], *arguments: Any) -> None:
    row, columns = (*arguments, function(*arguments)), table[function]
    if not columns:
        columns += [[] for _ in row]
    for column, entry in zip(columns, row, strict=True):
        column.append(entry)


def _in_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _has_same_contents(item: Any, saved: dict[Any, Any]) -> bool:
    now = contents(item) or {}
    return list(now) == list(saved) and all(map(is_, now.values(), saved.values()))
