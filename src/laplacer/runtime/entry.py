"""`apply`: from a model and a plan to a placed model, in one process or under `torchrun`."""

import warnings
from collections.abc import Sequence

import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.units import format_seconds
from laplacer.runtime import processes
from laplacer.runtime.devices import DeviceLike, check_present, local_transport, parse_devices
from laplacer.runtime.execution import Transport
from laplacer.runtime.matching import check_is_plan, state_devices
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.replicas import ReplicatedModel
from laplacer.runtime.stored_weights import Weights
from laplacer.runtime.weights import place_state


def apply(
    model: torch.nn.Module,
    plan: Plan,
    devices: Sequence[DeviceLike] | None = None,
    *,
    weights: Weights | None = None,
    distributed: bool | None = None,
    timeout: float = 300.0,
    own_share: bool = False,
) -> PlacedModel:
    """Move `model`'s weights to their planned devices, and return a module that runs it as planned.

    `devices` names the torch device of each of the plan's; by default the GPUs in order.
    `weights` is a safetensors file, a folder of them or a state dict, loaded straight onto the devices.
    Under `torchrun`, unless `distributed` is false, rank `d` runs device `d` and keeps only its weights.
    A rank that is silent for `timeout` seconds is taken for dead.

    A plan with a strategy runs on PyTorch's own engines, with a process for each device that it uses.
    There, `own_share` says that a call holds only the samples of this rank's replica.
    """
    check_is_plan(plan)
    if plan.strategy is not None:
        return _apply_strategy(model, plan, devices, weights, distributed, timeout, own_share)
    if own_share:
        raise LaplacerError("own_share=True needs a plan with a strategy. Give every rank the whole batch.")
    homes, count = state_devices(model, plan), plan.num_devices
    if plan.replica_devices and (distributed is False or processes.world_size() != count):
        raise LaplacerError(
            f"a plan with replicas needs a process for each of its {count} devices. Start the script with "
            f"torchrun --nproc-per-node={count} or its equal over several hosts, or place without replicas."
        )
    transport: Transport
    if distributed or (distributed is None and processes.world_size() > 1):
        if processes.world_size() != count or count == 1:
            raise LaplacerError(
                f"the plan has {count} devices, and this job {processes.world_size()} processes. Start one "
                "per device with torchrun, or pass distributed=False to run all devices in this process."
            )
        chosen = parse_devices([processes.own_device()] * count if devices is None else devices, count)
        check_present(chosen[processes.own_rank()])
        transport = processes.ProcessTransport(chosen, range(count), timeout)
        transport.check_same_plan(plan)
        if plan.replica_devices:
            return ReplicatedModel(model, plan, chosen, transport, weights, timeout)
    else:
        chosen = parse_devices(
            [f"cuda:{index}" for index in range(count)] if devices is None else devices, count
        )
        transport = local_transport(chosen)
        _warn_if_planned_for_processes(plan)
    place_state(model, homes, [d if transport.holds(i) else None for i, d in enumerate(chosen)], weights)
    return PlacedModel(model, plan, chosen, transport, homes)


def _apply_strategy(
    model: torch.nn.Module,
    plan: Plan,
    devices: Sequence[DeviceLike] | None,
    weights: Weights | None,
    distributed: bool | None,
    timeout: float,
    own_share: bool,
) -> PlacedModel:
    # PyTorch's engines take seconds to import.
    from laplacer.runtime.engines.engine import Engine
    from laplacer.runtime.engines.model import ParallelModel
    from laplacer.runtime.engines.settings import Settings

    settings = Settings(model, plan)
    count, started = len(settings.devices), 1 if distributed is False else processes.world_size()
    if started != count:
        raise LaplacerError(
            f"the plan's strategy needs {count} processes, one for each of its devices, and this job has "
            f"{started}. Start the script with torchrun --nproc-per-node={count} or its equal over several "
            "hosts, or place with other degrees."
        )
    if devices is None and count == 1:
        devices = [f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"]
    elif devices is None:
        devices = [processes.own_device()] * count
    elif not isinstance(devices, DeviceLike) and len(devices) == plan.num_devices > settings.devices[-1]:
        devices = [devices[device] for device in settings.devices]  # some of the cluster's may be idle
    chosen = parse_devices(devices, count)
    if len({device.type for device in chosen}) > 1:
        raise LaplacerError(f"devices = {devices!r}. A strategy needs devices of one type.")
    check_present(chosen[processes.own_rank() if count > 1 else 0])
    return ParallelModel(model, Engine(model, settings, chosen, weights, timeout), chosen, own_share)


def _warn_if_planned_for_processes(plan: Plan) -> None:
    if plan.processes == "per_device" and sum(plan.host_seconds) > plan.step_time:
        warnings.warn(
            f"the plan's {format_seconds(plan.step_time)} assumes a process for each device, and one process "
            f"needs {format_seconds(sum(plan.host_seconds))} to issue its ops. "
            "Start the script with torchrun, or place with processes=one.",
            stacklevel=3,
        )
