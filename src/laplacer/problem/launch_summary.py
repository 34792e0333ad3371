"""The torchrun commands that put a strategy's processes on the devices that its plan chose."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt

from laplacer.problem.units import format_ranges

_Numbers = Annotated[list[NonNegativeInt], Field(min_length=1)]
_LAUNCH = "Launch a script that calls laplacer.apply(model, plan)"


class HostDevices(NamedTuple):
    """The devices that a plan uses on one host."""

    in_cluster: _Numbers
    on_host: _Numbers  # CUDA numbers each host's devices from 0


def launch_notes(hosts: Sequence[HostDevices]) -> list[str]:
    """`hosts` come in the order of their lowest devices, which is that of their node ranks."""
    used = [device for host in hosts for device in host.in_cluster]
    if used != sorted(used):
        return [
            "torchrun numbers its processes host by host, so it cannot follow this plan. "
            "List each host's devices together in the cluster, and place again."
        ]
    first = hosts[0]
    if all(host.on_host == first.on_host for host in hosts):
        is_plain = used == (first.on_host if len(hosts) == 1 else list(range(len(used))))
        where = [f"Run it on the host{'s' * (len(hosts) > 1)} of {_devices(used)}."] * (not is_plain)
        return [*where, f"{_LAUNCH} with: {_command(first, len(hosts))}"]
    notes = [f"{_LAUNCH} on each host, with NODE set to its number."]
    for _, group in groupby(enumerate(hosts), lambda each: each[1].on_host):
        nodes, alike = zip(*group, strict=True)
        devices = _devices([device for host in alike for device in host.in_cluster])
        notes.append(f"NODE {format_ranges(nodes)}, with {devices}: {_command(alike[0], len(hosts))}")
    return notes


def _devices(numbers: Sequence[int]) -> str:
    return f"device{'s' * (len(numbers) > 1)} {format_ranges(numbers)}"


def _command(host: HostDevices, hosts: int) -> str:
    own = host.on_host
    visible = f"CUDA_VISIBLE_DEVICES={','.join(map(str, own))} " * (own[-1] >= len(own))
    if hosts == 1:
        return f"{visible}torchrun --nproc-per-node={len(own)} script.py"
    return (
        f"{visible}torchrun --nnodes={hosts} --nproc-per-node={len(own)} "
        "--node-rank=$NODE --master-addr=$FIRST_HOST script.py"
    )
