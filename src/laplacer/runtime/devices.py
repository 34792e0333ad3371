"""Torch devices as users name them, and how one process drives them."""

import re
from collections.abc import Sequence

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.execution import Transport
from laplacer.runtime.streams import StreamTransport
from laplacer.runtime.threads import ThreadTransport

DeviceLike = torch.device | str | int


def parse_devices(devices: Sequence[DeviceLike], count: int) -> list[torch.device]:
    if isinstance(devices, DeviceLike) or len(devices) != count:
        raise LaplacerError(
            f"the plan has {count} devices, but devices = {devices!r}. Give a list of {count}."
        )
    return [parse_device(device) for device in devices]


def parse_device(device: DeviceLike) -> torch.device:
    try:
        if isinstance(device, int):
            return torch.device("cuda", device)
        parsed = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        raise LaplacerError(f"{device!r} is no torch device. Write it like 'cuda:0' or 'cpu'.") from None
    return torch.device("cuda", 0) if parsed == torch.device("cuda") else parsed


def check_present(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if device.index >= torch.cuda.device_count():
        raise LaplacerError(
            f"there is no {device}: this machine has {torch.cuda.device_count()} GPUs. "
            "Name other devices; 'cpu' can stand in for any of them."
        )
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if built:
        major, minor = torch.cuda.get_device_capability(device)
        if 10 * major + minor < min(built):
            raise LaplacerError(
                f"{device} has compute capability {major}.{minor}, and this torch has kernels only from "
                f"{min(built) / 10} on. Install a build for an older CUDA, such as 12.6 for a V100."
            )


def local_transport(devices: Sequence[torch.device]) -> Transport:
    for device in devices:
        check_present(device)
    on_cores = len(devices) > 1 and all(device.type == "cpu" for device in devices)
    return ThreadTransport(devices) if on_cores else StreamTransport(devices)
