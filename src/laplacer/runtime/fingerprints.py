"""All that a trace depends on in the model, as a list that can be compared with a later one."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from laplacer.runtime.snapshots import Snapshot
from laplacer.sources.tracing.attribute_reads import Reads, read_part
from laplacer.sources.tracing.python_objects import ATOMS, contents, is_installed, summary
from laplacer.sources.tracing.torch_internals import (
    BUFFERS,
    PARAMETERS,
    TABLES,
    accumulation_hooks,
    global_hooks,
    gradient_hooks,
    write_count,
)

_OPERATORS = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "__float__")


class Fingerprint:
    """A description of all that can be reached from the attributes in `reads`.

    Two fingerprints have equal `tokens` if none of that has changed. The `snapshot` notes where each token
    came from, for a quicker test.
    """

    def __init__(self, model: torch.nn.Module, reads: Reads) -> None:
        self.reads, self.tokens, self.snapshot = reads, list[Any](), Snapshot()
        # Kept, so that no other object takes an identity that a token holds.
        self._objects: list[Any] = [model, global_hooks()]
        self._state, self._classes = set[int](), set[Hashable]()
        numbers: dict[int, int] = {}
        for item in self._objects:
            if (kind := type(item)) in ATOMS:
                self.tokens += kind, item
            elif kind in (OrderedDict, dict) and not item:  # most are empty
                self.tokens.append(kind)
                self.snapshot.add_container(item)
            elif id(item) in numbers:
                self.tokens.append(numbers[id(item)])
            else:
                numbers[id(item)] = len(numbers)
                self._add(item)
        self.snapshot.close()

    def taken_again(self, model: torch.nn.Module) -> "Fingerprint":
        return Fingerprint(model, self.reads)

    def _add(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            self._add_tensor(item)
        elif issubclass(kind, torch.nn.Module):
            self._add_module(item)
        elif (inside := contents(item)) is None:
            self.tokens.append(summary(item) or id(item))
            self.snapshot.add_closed(item)
        else:
            self.snapshot.add_open(item, inside, self.reads.get(id(item)))
            inside = read_part(item, inside, self.reads)
            self.tokens += kind, len(inside)
            self._objects += *inside, *inside.values()
        if id(item) in self.reads:
            self._add_class(kind, self.reads[id(item)])

    def _add_module(self, module: torch.nn.Module) -> None:
        own = dict(read_part(module, vars(module), self.reads))
        self.snapshot.add_module(module, self.reads.get(id(module)))
        weights = own[PARAMETERS].values(), own[BUFFERS].values()
        self._state.update(*(map(id, table) for table in weights))
        for table in map(own.pop, TABLES):
            self.tokens.append(list(table))
            self._objects += table.values()
        self.tokens += id(module), type(module), list(own)
        self._objects += own.values()

    def _add_class(self, kind: type, names: dict[str, None]) -> None:
        """Add the members that were read, and those like `__call__` that Python finds without a read."""
        if (key := (kind, *names)) in self._classes:
            return
        self._classes.add(key)
        for base in kind.__mro__:
            special = () if is_installed(base.__module__) else _OPERATORS
            self.snapshot.add_members(base, (*names, *special))
            self._objects += [vars(base)[name] for name in (*names, *special) if name in vars(base)]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        """Add a tensor's layout. Unless it is read anew at each call, as weights are, writes count too."""
        self.snapshot.add_tensor(tensor)
        self.tokens += tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()
        if id(tensor) not in self._state:
            is_read_anew = tensor.is_inference() or isinstance(tensor, torch.nn.Parameter)
            self.tokens += id(tensor), is_read_anew or write_count(tensor)
            if not is_read_anew:
                self.snapshot.add_result(write_count, tensor)
        self._objects += gradient_hooks(tensor), accumulation_hooks(tensor)
