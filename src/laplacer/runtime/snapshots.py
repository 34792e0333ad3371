"""A quick test that a model is untouched: each place that a trace depends on still holds the same object.

It runs at every step, so its loops are all inside `map`. Where it fails, the fingerprint decides.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from operator import call, is_, itemgetter
from types import FunctionType
from typing import Any

import torch

from laplacer.sources.tracing.attribute_reads import EVERY, IMMUTABLE_TYPE
from laplacer.sources.tracing.python_objects import MISSING, contents, is_installed, summary
from laplacer.sources.tracing.torch_internals import TABLES, TENSOR_HOOKS, tensors_unchanged

Columns = defaultdict[Callable[..., Any], list[list[Any]]]  # a function's arguments, and last its results
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")


class Snapshot:
    """The places to watch, and what they hold now. Add them all, call `close`, and later ask `holds`."""

    def __init__(self) -> None:
        self._same: Columns = defaultdict(list)  # these must give the same objects again
        self._equal: Columns = defaultdict(list)  # and these equal ones
        # For each namespace: what gets the names that it has, and what tests that it lacks the others.
        self._getters, self._namespaces, self._values = list[Any](), list[Any](), list[Any]()
        self._lacks, self._absent = list[Any](), list[list[str]]()
        self._empty: list[Any] = []
        self._iterables, self._entries = list[Iterable[Any]](), list[Any]()
        self._opened: list[tuple[Any, dict[Any, Any]]] = []
        self._tensors: list[torch.Tensor] = []
        self._watched = set[tuple[int, str]]()

    def close(self) -> None:
        self._has_same_tensors = tensors_unchanged(self._tensors)

    def holds(self) -> bool:
        if any(self._empty) or not all(map(call, self._lacks, self._absent)) or not self._has_same_tensors():
            return False
        for function, (items, results) in self._equal.items():
            if list(map(function, items)) != results:
                return False
        for function, (*arguments, results) in self._same.items():
            if not all(map(is_, map(function, *arguments), results)):
                return False
        try:
            if not all(
                map(is_, chain.from_iterable(map(call, self._getters, self._namespaces)), self._values)
            ):
                return False
        except KeyError:
            return False
        is_same = all(map(is_, chain.from_iterable(self._iterables), self._entries))
        return is_same and all(_has_same_contents(*pair) for pair in self._opened)

    def add_result(self, function: Callable[[Any], Any], item: Any) -> None:
        _note(self._equal, function, item)

    def add_container(self, container: Any) -> None:
        """Watch the entries of a mapping, list or set, and their order."""
        if not container:
            self._empty.append(container)
            return
        self.add_result(len, container)
        views = [container, container.values()] if isinstance(container, Mapping) else [container]
        self._iterables += views
        self._entries += chain.from_iterable(views)

    def add_tensor(self, tensor: torch.Tensor) -> None:
        self.add_result(TENSOR_HOOKS, tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            self._tensors.append(tensor)
        else:
            self.add_result(_tensor_facts, tensor)

    def add_module(self, module: torch.nn.Module, names: Collection[str] | None) -> None:
        """`names` are the attributes that were read, or `None` if that is not known."""
        self._add_attributes(module, names if names is None else {"training", *TABLES, *names})
        for table in TABLES:
            self.add_container(vars(module)[table])

    def add_members(self, kind: type, names: Iterable[str]) -> None:
        if not kind.__flags__ & IMMUTABLE_TYPE:
            self._add_entries(kind, vars(kind), names)

    def add_closed(self, item: Any) -> None:
        """Watch an object whose contents cannot be seen, by its summary."""
        if summary(item) is not None:
            self.add_result(summary, item)

    def add_open(self, item: Any, inside: dict[Any, Any], names: Collection[str] | None) -> None:
        """Watch an object whose contents are `inside`.

        `names` are the attributes that were read, if known.
        """
        kind, labels = type(item), [label for label in inside if type(label) is str]
        if kind in (dict, list, set, OrderedDict):
            self.add_container(item)
        elif issubclass(kind, type):
            self.add_container(vars(item))
            _note(self._same, getattr, item, "__bases__")
        elif kind is weakref.ref:
            _note(self._same, weakref.ref.__call__, item)
        elif kind is FunctionType and not any("." in label for label in labels):
            self._add_function(item, labels)
        elif (
            "__class__" in inside
            and hasattr(item, "__dict__")
            and inside.keys() == {"__class__", *vars(item)}
        ):
            self._add_attributes(item, names)
        elif kind is not tuple and kind is not frozenset:
            self._opened.append((item, inside))

    def _add_attributes(self, item: Any, names: Collection[str] | None) -> None:
        _note(self._same, type, item)
        _note(self._same, vars, item)
        if names is None or EVERY in names:
            self.add_container(vars(item))
        else:
            self._add_entries(item, vars(item), names)

    def _add_entries(self, owner: Any, entries: Mapping[str, Any], names: Iterable[str]) -> None:
        names = [name for name in dict.fromkeys(names) if (id(owner), name) not in self._watched]
        self._watched.update((id(owner), name) for name in names)
        if present := [name for name in names if name in entries]:
            getter = itemgetter(*present * (2 if len(present) == 1 else 1))  # one name would give no tuple
            self._getters.append(getter)
            self._namespaces.append(entries)
            self._values += getter(entries)
        if absent := [name for name in names if name not in entries]:
            self._lacks.append(entries.keys().isdisjoint)
            self._absent.append(absent)

    def _add_function(self, function: FunctionType, labels: list[str]) -> None:
        """Watch a function that reaches into none of the user's own modules."""
        for name in _FUNCTION_PARTS:
            _note(self._same, getattr, function, name)
        for cell in function.__closure__ or ():
            _note(self._same, _in_cell, cell)
        namespace = function.__globals__
        if not is_installed(namespace.get("__name__")):  # a name that now holds a library may be rebound
            labels += [name for name in function.__code__.co_names if name in namespace]
        self._add_entries(namespace, namespace, (name for name in labels if name not in _FUNCTION_PARTS))


def _note(table: Columns, function: Callable[..., Any], *arguments: Any) -> None:
    row, columns = (*arguments, function(*arguments)), table[function]
    if not columns:
        columns += [[] for _ in row]
    for column, entry in zip(columns, row, strict=True):
        column.append(entry)


def _tensor_facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.layout == torch.strided and tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad


def _in_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _has_same_contents(item: Any, saved: dict[Any, Any]) -> bool:
    now = contents(item) or {}
    return list(now) == list(saved) and all(map(is_, now.values(), saved.values()))
