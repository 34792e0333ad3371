"""Arguments and outputs as named leaves, and the containers to put them back into.

Torch's pytrees open only the classes that are registered with it. Real code also uses its own dataclasses
and mappings, and registering those would change the whole process.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from laplacer.sources.tracing.torch_internals import TreeSpec, tree_flatten, tree_is_leaf

PLAIN = (Number, str, Enum, torch.Size, torch.dtype, torch.device, type(None))
ACCEPTED = "tensors, numbers and strings, alone or in tuples, lists, mappings and dataclasses"

Path = tuple[Any, ...]


class Structure(NamedTuple):
    kind: Any = None  # a `TreeSpec` of one level, a class, or `None` for a leaf
    keys: tuple[Any, ...] = ()
    parts: tuple["Structure", ...] = ()

    def fill(self, leaves: Iterable[Any]) -> Any:
        leaves = iter(leaves)
        if self.kind is None:
            return next(leaves)
        values = [part.fill(leaves) for part in self.parts]
        if isinstance(self.kind, TreeSpec):
            return self.kind.unflatten(values)
        named = dict(zip(self.keys, values, strict=True))
        if issubclass(self.kind, Mapping):
            return self.kind(named)
        record = self.kind.__new__(self.kind)  # its `__post_init__` has already had its effect
        for name, value in named.items():
            object.__setattr__(record, name, value)
        return record


def flatten(tree: Any, path: Path = ()) -> tuple[list[tuple[Path, Any]], Structure]:
    """Each leaf with the keys that lead to it."""
    kind, children = _open(tree)
    if kind is None:
        return [(path, tree)], Structure()
    flat = [flatten(child, (*path, key)) for key, child in children.items()]
    leaves = [leaf for own, _ in flat for leaf in own]
    return leaves, Structure(kind, tuple(children), tuple(structure for _, structure in flat))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _open(node: Any) -> tuple[Any, Mapping[Any, Any]]:
    if isinstance(node, (torch.Tensor, type, *PLAIN)):
        return None, {}
    if not isinstance(node, Mapping) and dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return type(node), fields | getattr(node, "__dict__", {})
    if not tree_is_leaf(node):
        values, spec = tree_flatten(node, lambda child: child is not node)
        keys = node if isinstance(node, Mapping) else getattr(node, "_fields", range(len(values)))
        return spec, dict(zip(keys, values, strict=True))
    if isinstance(node, Mapping):
        return type(node), node
    return (type(node), vars(node)) if isinstance(node, SimpleNamespace) else (None, {})
