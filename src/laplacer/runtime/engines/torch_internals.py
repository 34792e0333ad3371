# ruff: noqa: SLF001
"""torch's private names that only the engines and their dry run need.

They are apart from those of tracing because `torch.distributed` takes long to import.
"""

from typing import Any

import torch

from laplacer.errors import private_names_of

with private_names_of("torch", torch.__version__, tried="2.13"):
    from torch._C._distributed_c10d import FakeWork, _resolve_process_group
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore as FakeStore

    forget_meshes = _clear_sharding_prop_cache
    flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
    efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
    _FAKE_MODE, _active_mode = torch._C._TorchDispatchModeKey.FAKE, torch._C._get_dispatch_mode


def is_fake_mode_active() -> bool:
    return _active_mode(_FAKE_MODE) is not None


def finished_work() -> Any:
    """What an op of `torch.ops.c10d` returns for its caller to wait on."""
    return FakeWork().boxed()


def group_in(argument: Any) -> Any:
    """The process group that a collective's argument names or wraps."""
    if isinstance(argument, str):
        return _resolve_process_group(argument)  # type: ignore[arg-type]
    is_wrapped = isinstance(argument, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(argument) if is_wrapped else argument
