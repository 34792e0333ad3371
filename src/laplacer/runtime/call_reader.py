"""Naming a call's arguments. That is slow, so it is done once for each way of nesting them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.trees import PLAIN, Structure

_LEAVES = (torch.Tensor, *PLAIN)
_MOST_KEPT = 256


class _Names(NamedTuple):
    given: list[str]
    added: dict[str, Any]  # the arguments that `Call.of` adds, such as `use_cache`
    structure: Structure


class CallReader:
    """Turns a call's arguments into a `Call`, and remembers the names for each way of nesting them."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Names] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CallReader, ()

    def read(
        self, model: torch.nn.Module, args: Any, kwargs: Any, autocast: Autocast, scale: torch.Tensor | None
    ) -> Call:
        """Return the call that `Call.of` would, with this autocast and loss scale."""
        leaves, forward = list[Any](), model.forward
        try:
            key = getattr(forward, "__func__", forward), _nesting(args, leaves), _nesting(kwargs, leaves)
            names = self._known.get(key)
        except TypeError:
            call = Call.of(model, args, kwargs)
            return Call(call.leaves, call.structure, autocast, scale)
        if names is None:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            call = Call.of(model, args, kwargs)
            added = dict(list(call.leaves.items())[len(leaves) :])
            names = self._known[key] = _Names(list(call.leaves)[: len(leaves)], added, call.structure)
        return Call(
            dict(zip(names.given, leaves, strict=True), **names.added), names.structure, autocast, scale
        )


def _nesting(item: Any, leaves: list[Any]) -> Hashable:
    """Collects the leaves in order. Raises a TypeError for any other container than Python's own three."""
    kind = type(item)
    if kind is dict:
        return tuple(item), *[_nesting(part, leaves) for part in item.values()], kind
    if kind is tuple or kind is list:
        return *[_nesting(part, leaves) for part in item], kind
    if not isinstance(item, _LEAVES):
        raise TypeError
    leaves.append(item)
    return None
