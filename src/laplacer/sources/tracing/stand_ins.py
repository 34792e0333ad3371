"""Lending a model fake parameters and buffers for one call, and finding what that call did to the model."""

import random
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as module_hooks

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.program import Layout, Value
from laplacer.sources.tracing.recorder import Recorder

_CONTAINERS = (list, dict, OrderedDict, set)


class StandIns:
    """Make it among the recorder's fake tensors, before the recorder itself is entered."""

    def __init__(self, model: torch.nn.Module, recorder: Recorder) -> None:
        self.model, self.recorder = model, recorder
        self.weights: dict[torch.Tensor, Value] = {}
        self._memory: dict[str, torch.Tensor] = {}  # by name; `.data = ...` takes a stand-in's own away
        self._saved = {path: (module, dict(vars(module))) for path, module in model.named_modules()}
        self._generators = _python_generators()
        for real, names in state_names(model).items():
            value = Value(Layout.dense(real), None, tuple(names), isinstance(real, torch.nn.Parameter))
            fake = recorder.add_state(real, value)
            self._memory |= dict.fromkeys(names, fake.detach())
            if fake.requires_grad:
                self.weights[fake] = value
                for hook in (real._backward_hooks or {}).values():
                    fake.register_hook(hook)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Also tells the recorder which module is running."""
        paths = {id(module): path for path, (module, _) in self._saved.items()}
        running, fakes = self.recorder.modules, self.recorder.stand_ins

        def enter(module: torch.nn.Module, *_: Any) -> None:
            running.append(paths.get(id(module), running[-1]))

        def leave(*_: Any) -> None:
            running.pop()

        with (
            module_hooks.register_module_forward_pre_hook(enter),
            module_hooks.register_module_forward_hook(leave, always_call=True),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # from compiled modules
            try:
                for module, saved in self._saved.values():
                    # Copies, so that what `forward` stores in the module, a cache say, is thrown away.
                    vars(module).update({k: v.copy() for k, v in saved.items() if type(v) in _CONTAINERS})
                    for table in ("_parameters", "_buffers"):
                        vars(module)[table] = {k: fakes.get(t) for k, t in saved[table].items()}
                yield
            finally:
                for module, saved in self._saved.values():
                    vars(module).clear()
                    vars(module).update(saved)

    def store_reassigned(self) -> None:
        """`self.average = ...` or `self.weight.data = ...` in `forward` becomes a write in place."""
        ref, writes = self.recorder.ref, {}
        for now, names in state_names(self.model).items():
            for name in filter(self._memory.__contains__, names):
                if now.shape != self._memory[name].shape:
                    raise LaplacerError(f"{name} changes its shape. Give it its final shape at first.")
                if ref(now) != ref(self._memory[name]):
                    # In `self.last, self.mean = self.mean, new`, one write changes what the other reads.
                    writes[name] = now.detach().clone() if ref(now).value.is_state else now.detach()
        for name, values in writes.items():
            self.recorder.modules.append(name.rpartition(".")[0])
            self._memory[name].copy_(values)

    def caveats(self) -> list[str]:
        """What the call has carried over to the next one in Python, where a plan cannot follow."""
        written = {id(value.constant) for op in self.recorder.ops for value in op.changes}
        found = []
        for path, (module, saved) in self._saved.items():
            for key, before in saved.items():
                now = vars(module).get(key)
                if isinstance(before, torch.Tensor):
                    changed = before in self.recorder.met and (now is not before or id(before) in written)
                else:
                    changed = isinstance(before, Number) and repr(now) != repr(before)
                if changed:
                    found.append(
                        f"`forward` changes {f'{path}.{key}'.lstrip('.')}, which a placed model does not do. "
                        "If it matters, make it a buffer or change it between steps."
                    )
        if self._generators != _python_generators():
            found.append(
                "`forward` draws from Python's or NumPy's generator, and a placed model repeats that one "
                "draw at every step. If it matters, draw with torch."
            )
        return found


def _python_generators() -> Hashable:
    _, words, *position = np.random.get_state()
    return random.getstate(), bytes(words), *position  # type: ignore[arg-type]
