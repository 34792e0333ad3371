"""What a traced call did to the Python objects around the model, which a plan cannot do again."""

import random
from collections.abc import Hashable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.nn.modules import module as modules

from laplacer.sources.tracing.python_objects import ATOMS, MISSING, contents, is_record, restore, summary
from laplacer.sources.tracing.recorder import Recorder

_OWN_TO_MODULES = frozenset(vars(torch.nn.Module())) - {"training"}  # the tables of weights and hooks


class _Held(NamedTuple):
    name: str
    item: Any
    contents: dict[Any, Any]
    is_users: bool  # a library may keep notes in its own objects


def global_hooks() -> list[Any]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(modules, f"_global_{kind}_hooks") for kind in kinds]


class SideEffects:
    """Make it before the call."""

    def __init__(self, model: torch.nn.Module) -> None:
        hooks = [hook for table in global_hooks() for hook in table.values()]
        self._held, self._summaries = [], []
        for name, item, inside, is_users in _walk(model, *hooks):
            if inside is not None:
                self._held.append(_Held(name, item, inside, is_users))
            elif (state := summary(item)) is not None:
                self._summaries.append((name, item, state))
        self._generators = _python_generators()

    def undo(self, recorder: Recorder) -> list[str]:
        """Put everything back, so that no fake tensor stays behind. Returns what the user should know."""
        changed = [name for name, item, state in self._summaries if summary(item) != state]
        kept, written = [], {id(value.constant) for op in recorder.ops for value in op.changes}
        weights, seen = set(map(id, recorder.stand_ins.values())), {id(held.item) for held in self._held}
        for name, item, before, is_users in self._held:
            changed += [name] * (id(item) in written)
            now = contents(item) or {}
            keys = [
                key for key in before | now if not _is_same(before.get(key, MISSING), now.get(key, MISSING))
            ]
            fakes = {key: list(_fakes(now.get(key), seen)) for key in keys}
            for key in keys:
                label, old = _label(name, item, key), before.get(key, MISSING)
                if isinstance(item, torch.nn.Module) and _is_remade(item, key):
                    is_table = key in ("_parameters", "_buffers")
                    filled = [own for own, new in now[key].items() if new is not None] if is_table else []
                    kept += [_label(name, item, own) for own in filled if old.get(own) is None]
                    continue
                if isinstance(old, torch.Tensor) and old in recorder.met:
                    changed.append(label)
                elif not weights.issuperset(map(id, fakes[key])):
                    kept.append(label)
                elif is_users and not fakes[key] and (isinstance(old, Number) or isinstance(item, list)):
                    changed.append(label)
            if keys and (is_users or isinstance(item, torch.nn.Module) or any(fakes.values())):
                restore(item, before)
        return [*_caveats(changed, kept), *[_OWN_GENERATOR] * (self._generators != _python_generators())]


_OWN_GENERATOR = (
    "`forward` draws from Python's or NumPy's generator, and a placed model repeats that one "
    "draw at every step. If it matters, draw with torch."
)


def _caveats(changed: list[str], kept: list[str]) -> Iterator[str]:
    if changed:
        yield (
            f"`forward` changes {_listed(changed)}, which a placed model does not do. "
            "If it matters, make it a buffer or change it between steps."
        )
    if kept:
        yield (
            f"`forward` or a hook keeps a tensor in {_listed(kept)}. A placed model runs Python code only "
            "while tracing, so nothing is kept there. If you need the tensor, return it."
        )


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _walk(*roots: Any, skipped: Any = ()) -> Iterator[tuple[str, Any, dict[Any, Any] | None, bool]]:
    """Nearest first, so that each object goes by its plainest name."""
    queue, seen = [("", root, True) for root in roots], set()
    for name, item, is_users in queue:
        if type(item) in ATOMS or id(item) in seen or id(item) in skipped:
            continue
        seen.add(id(item))
        if isinstance(item, torch.nn.Module):
            is_users = True
        elif not isinstance(item, torch.Tensor | type):
            is_users &= is_record(type(item))
        yield name, item, (inside := contents(item)), is_users
        for key, child in (inside or {}).items():
            if type(child) in ATOMS:
                continue
            if key == "_modules" and isinstance(item, torch.nn.Module):
                queue += [(f"{name}.{own}".lstrip("."), module, True) for own, module in child.items()]
            queue.append((_label(name, item, key), child, is_users))


def _label(name: str, item: Any, key: Any) -> str:
    if isinstance(item, dict | list | tuple | set):
        return name
    return (
        str(key) if callable(item) and not isinstance(item, torch.nn.Module) else f"{name}.{key}".lstrip(".")
    )


def _fakes(item: Any, skipped: set[int]) -> Iterator[torch.Tensor]:
    return (each for _, each, *_ in _walk(item, skipped=skipped) if isinstance(each, FakeTensor))


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in ATOMS and before == now)


def _is_remade(module: torch.nn.Module, key: str) -> bool:
    """Weight norm, spectral norm and pruning make the weight anew before each call."""
    return key in _OWN_TO_MODULES or not {f"{key}_orig", f"{key}_g"}.isdisjoint(module._parameters)


def _python_generators() -> Hashable:
    return random.getstate(), summary(np.random.mtrand._rand)
