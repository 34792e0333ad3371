"""What a traced call did to the Python objects around the model, which a plan cannot do again."""

import random
from collections.abc import Container, Hashable, Iterator
from enum import IntEnum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.nn.modules import module as modules

from laplacer.sources.tracing.python_objects import ATOMS, MISSING, contents, is_record, restore, summary
from laplacer.sources.tracing.recorder import Recorder

_OWN_TO_MODULES = frozenset(vars(torch.nn.Module())) - {"training"}  # the tables of weights and hooks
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
    MODEL = 0  # a change is undone and reported
    USER = 1  # such as a hook's list: a change is reported
    LIBRARY = 2  # which may keep notes of its own


class _Held(NamedTuple):
    name: str
    item: Any
    owner: _Owner
    contents: dict[Any, Any] | None


def global_hooks() -> list[dict[int, Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(modules, f"_global_{kind}_hooks") for kind in kinds]


class SideEffects:
    """Make it before the call."""

    def __init__(self, model: torch.nn.Module) -> None:
        hooks = [hook for table in global_hooks() for hook in table.values()]
        self._held = list(_walk([model, *hooks]))
        self._summaries = [summary(held.item) for held in self._held]
        self._generators = _python_generators()

    def undo(self, recorder: Recorder) -> list[str]:
        """Leave the model as it was, and no fake tensor anywhere. Returns what the user should know."""
        written = {id(value.constant) for op in recorder.ops for value in op.changes if not value.names}
        weights, seen = set(map(id, recorder.stand_ins.values())), {id(held.item) for held in self._held}
        changed, kept = list[str](), list[str]()
        for held, state in zip(self._held, self._summaries, strict=True):
            if id(held.item) in written or (state is not None and state != summary(held.item)):
                changed.append(held.name)
            has_fakes, differences = False, list(_differences(held))
            for name, old, new in differences:
                fakes = {id(each.item) for each in _walk([new], seen) if isinstance(each.item, FakeTensor)}
                has_fakes |= bool(fakes)
                is_count = isinstance(old, Number) or isinstance(held.item, list)
                if name and isinstance(old, torch.Tensor) and old in recorder.met:
                    changed.append(name)
                elif name and fakes - weights:
                    kept.append(name)
                elif name and is_count and not fakes and held.owner != _Owner.LIBRARY:
                    changed.append(name)
            if differences and (has_fakes or held.owner == _Owner.MODEL):
                restore(held.item, held.contents or {})
        caveats = [
            text.format(_listed(names)) for text, names in ((_CHANGES, changed), (_KEEPS, kept)) if names
        ]
        return caveats + [_DRAWS] * (self._generators != _python_generators())


def _differences(held: _Held) -> Iterator[tuple[str, Any, Any]]:
    """The name, the old value and the new. What is no news to the user has no name."""
    before, now = held.contents or {}, contents(held.item) or {}
    for key in before | now:
        old, new = before.get(key, MISSING), now.get(key, MISSING)
        if old is new or (type(old) is type(new) and type(new) in ATOMS and old == new):
            continue
        if not (isinstance(held.item, torch.nn.Module) and _is_remade(held.item, key)):
            yield _name(held, key), old, new
            continue
        yield "", old, new
        if key in ("_parameters", "_buffers"):
            yield from ((_name(held, name), None, new[name]) for name in new if old.get(name) is None)


def _is_remade(module: torch.nn.Module, key: str) -> bool:
    """Weight norm, spectral norm and pruning make the weight anew before each call."""
    return key in _OWN_TO_MODULES or not {f"{key}_orig", f"{key}_g"}.isdisjoint(module._parameters)


def _walk(roots: list[Any], skipped: Container[int] = ()) -> Iterator[_Held]:
    """Nearest first, so that each object goes by its plainest name."""
    queue, seen = [("", root, _Owner.MODEL) for root in roots], set()
    for name, item, owner in queue:
        if type(item) in ATOMS or id(item) in seen or id(item) in skipped:
            continue
        seen.add(id(item))
        is_module = isinstance(item, torch.nn.Module)
        if is_module:
            owner = _Owner.MODEL
        elif not (isinstance(item, torch.Tensor | type) or is_record(type(item))):
            owner = _Owner.LIBRARY
        elif callable(item):
            owner = max(owner, _Owner.USER)
        yield (held := _Held(name, item, owner, contents(item)))
        if is_module:
            queue += [(_name(held, key), module, owner) for key, module in item._modules.items()]
        inside = (held.contents or {}).items()
        queue += [(_name(held, key), child, owner) for key, child in inside if type(child) not in ATOMS]


def _name(held: _Held, key: Any) -> str:
    if isinstance(held.item, dict | list | tuple | set):
        return held.name
    is_function = callable(held.item) and not isinstance(held.item, torch.nn.Module)
    return str(key) if is_function else f"{held.name}.{key}".lstrip(".")


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _python_generators() -> Hashable:
    return random.getstate(), summary(np.random.mtrand._rand)
