"""accelerate's hooks on a dispatched model. Importing this file imports accelerate."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from accelerate import hooks
from accelerate.utils import find_device, send_to_device

from laplacer.runtime.between_modules import MoveOperands, inside_module


# peft looks a hook's class up in accelerate by its name, so this one must have the same.
class AlignDevicesHook(hooks.AlignDevicesHook):
    """Leaves weights alone, and lets a module add to a list or dict that it is given.

    accelerate's hands over a copy of each, so what the module puts there is silently lost.
    """

    def init_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        self._copies: list[tuple[Any, Any, Any]] = []  # the caller's, the module's, and what that held
        return module

    def pre_forward(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        self._copies = []
        return self._moved(args), {key: self._moved(value, key) for key, value in kwargs.items()}

    def post_forward(self, module: torch.nn.Module, output: Any) -> Any:
        copies, self._copies = self._copies, []
        for original, copy, before in copies:
            _copy_changes(original, copy, before)
        if not self.io_same_device or _is_on(output, self.input_device):
            return output
        return super().post_forward(module, output)

    def _moved(self, value: Any, key: Any = None) -> Any:
        if key in self.skip_keys or _is_on(value, self.execution_device):
            return value
        if type(value) not in (tuple, list, dict):
            return send_to_device(value, self.execution_device)
        if isinstance(value, dict):
            copy: Any = {key: self._moved(item, key) for key, item in value.items()}
        else:
            copy = type(value)(map(self._moved, value))
        if not isinstance(value, tuple):
            self._copies.append((value, copy, copy.copy()))
        return copy


def _is_on(value: Any, device: torch.device | None) -> bool:
    if isinstance(value, torch.Tensor):
        return value.device == device
    if isinstance(value, Mapping | tuple | list):
        return all(_is_on(item, device) for item in _entries(value))
    return isinstance(value, torch.nn.Module) or not hasattr(value, "to")


def _entries(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, Mapping) else container)


def _is_same(one: Any, other: Any) -> bool:
    if len(one) != len(other) or (isinstance(one, dict) and list(one) != list(other)):
        return False
    return all(a is b for a, b in zip(_entries(one), _entries(other), strict=True))


def _copy_changes(original: Any, copy: Any, before: Any) -> None:
    """Entries that the module left alone stay the caller's own, on their own devices."""
    if _is_same(copy, before):
        return
    own = dict(zip(map(id, _entries(before)), _entries(original), strict=False))
    entries = [own.get(id(item), item) for item in _entries(copy)]
    original.clear()
    if isinstance(original, dict):
        original.update(zip(copy, entries, strict=True))
    else:
        original.extend(entries)


def attach_hooks(
    model: torch.nn.Module,
    device_map: Mapping[str, torch.device],
    input_device: torch.device,
    graph_info: Mapping[str, Any],
) -> None:
    """Add the hooks, in place of those of an earlier dispatch. The weights must already be in place."""
    hooks.remove_hook_from_submodules(model)
    modules = dict(model.named_modules())
    for module in modules.values():
        if getattr(module.forward, "func", None) in (inside_module, _whole_model):
            module.forward = module.forward.__wrapped__
    # A transformers model names the arguments that each layer must share, such as its cache.
    named = (getattr(module, "_skip_keys_device_placement", None) or () for module in modules.values())
    skip_keys = [*{key for keys in named for key in ([keys] if isinstance(keys, str) else keys)}]

    if is_split := len({input_device, *device_map.values()}) > 1:
        for name in device_map.keys() & modules.keys():  # the others are weights outside all modules
            block = modules[name]
            _wrap_forward(block, inside_module)
            # A parent may call a part of the block directly, as it must with a ModuleDict.
            for part in block.modules():
                if part is block or [*part.parameters(recurse=False), *part.buffers(recurse=False)]:
                    hooks.add_hook_to_module(part, AlignDevicesHook(device_map[name], skip_keys=skip_keys))
    planned = graph_info.get("training"), graph_info.get("autocast")
    _wrap_forward(model, _whole_model, model, input_device if is_split else None, *planned)
    hooks.add_hook_to_module(model, AlignDevicesHook(input_device, io_same_device=True, skip_keys=skip_keys))


def _wrap_forward(module: torch.nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """`copy.deepcopy` can follow a partial, and `Trainer` reads the signature through it."""
    module.forward = update_wrapper(partial(wrapper, module.forward, *settings), module.forward)


def _whole_model(
    forward: Callable[..., Any],
    model: torch.nn.Module,
    input_device: torch.device | None,
    for_training: bool,
    autocast: str | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run the model's `forward`, and warn if the call is not of the planned kind.

    `input_device` is `None` if the whole model is on one device.
    """
    if not for_training and model.training and torch.is_grad_enabled():
        warnings.warn(
            "the plan is for inference, so its memory leaves out gradients and what they need. Trace with "
            "training=True and place again, or call model.eval() and run under torch.no_grad().",
            stacklevel=1,
        )
    if autocast and not any(map(torch.is_autocast_enabled, ("cuda", "cpu"))):
        warnings.warn(
            f"the plan's time and memory assume autocast={autocast}, which a dispatched model does not turn "
            f'on. Call it under torch.autocast("cuda", torch.{autocast}), or give Trainer bf16 or fp16.',
            stacklevel=1,
        )
    if input_device is None:
        return forward(*args, **kwargs)
    with MoveOperands(model, input_device):
        return forward(*args, **kwargs)
