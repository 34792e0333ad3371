"""Lending a model fake parameters and buffers for one call."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.calls import state_names, without_adapters
from laplacer.sources.tracing.program import Value
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.shared_memory import sharing_sets
from laplacer.sources.tracing.torch_internals import BUFFERS, PARAMETERS, accumulation_hooks, gradient_hooks

_LATE_HOOKS = (
    "a placed model does not call hooks from register_post_accumulate_grad_hook. Do that after `step`."
)


class StandIns:
    """Fake copies of a model's state. Make it inside `recorder.faking()`, before the recorder is entered."""

    def __init__(self, model: torch.nn.Module, recorder: Recorder) -> None:
        self.model, self.recorder = model, recorder
        self.weights: dict[torch.Tensor, Value] = {}
        self._memory: dict[str, torch.Tensor] = {}  # by name; `.data = ...` takes a stand-in's own away
        recorder.sharing = {tensor: tensors for tensors in sharing_sets(model) for tensor in tensors}
        for real, names in state_names(model).items():
            fake = recorder.add_state(real, tuple(names))
            self._memory |= dict.fromkeys(names, fake.detach())
            if fake.requires_grad:
                self.weights[fake] = recorder.state[-1]
                for hook in (gradient_hooks(real) or {}).values():
                    fake.register_hook(hook)
                if accumulation_hooks(real):
                    recorder.caveats[_LATE_HOOKS] = None

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the stand-ins into the model, and tell the recorder which module is running.

        `SideEffects.undo` takes them out again.
        """
        paths = {id(module): path for path, module in self.model.named_modules()}
        if (inner := without_adapters(self.model)) is not self.model:
            # peft calls either the model or a wrapper that skips its hooks. Both give the same op names.
            paths[id(self.model.base_model)] = paths[id(inner)]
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
            for module in self.model.modules():
                for table in (PARAMETERS, BUFFERS):
                    vars(module)[table] = {
                        name: fakes.get(real) for name, real in vars(module)[table].items()
                    }
            yield

    def store_reassigned(self) -> None:
        """`self.average = ...` or `self.weight.data = ...` in `forward` becomes a write in place."""
        ref, writes = self.recorder.ref, {}
        for now, names in state_names(self.model).items():
            for name in filter(self._memory.__contains__, names):
                if now.shape != self._memory[name].shape:
                    raise LaplacerError(f"{name} changes its shape. Give it its final shape at first.")
                if ref(now) != ref(self._memory[name]):
                    if ref(self._memory[name]).value.aliases:
                        raise LaplacerError(f"{name} shares its memory, and is replaced. Change it in place.")
                    # In `self.last, self.mean = self.mean, new`, one write changes what the other reads.
                    writes[name] = now.detach().clone() if ref(now).value.is_state else now.detach()
        for name, values in writes.items():
            self.recorder.modules.append(name.rpartition(".")[0])
            self._memory[name].copy_(values)
