"""A plan at module level, in the forms that accelerate and torch.distributed.pipelining take."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.plan_data import ModuleLayout, PlanData


def check_layout(plan: PlanData) -> None:
    if (layout := plan.modules) is None:
        return
    named = {*layout.calls, *(module for tie in layout.ties for module in tie)}
    if unknown := (set(layout.ops.values()) - set(plan.op_names)) | (named - layout.ops.keys()):
        raise LaplacerError(f"modules names {min(unknown)!r}, which the plan lacks. Place the graph again.")
    if len(layout.hosts) != plan.num_devices:
        raise LaplacerError(f"modules.hosts needs one entry for each of the {plan.num_devices} devices.")


def _layout(plan: PlanData, wanted: str) -> tuple[ModuleLayout, dict[str, int]]:
    if plan.strategy:
        raise LaplacerError(f"{wanted} cannot express a strategy. Run this plan with laplacer.apply.")
    if plan.modules is None:
        raise LaplacerError(
            f"this plan places single ops, and {wanted} can only place whole modules. "
            'Place the graph again with granularity="module", or run this plan with laplacer.apply.'
        )
    device_of = dict(zip(plan.op_names, plan.devices.tolist(), strict=True))
    return plan.modules, {module: device_of[op] for module, op in plan.modules.ops.items()}


def device_map(plan: PlanData, devices: Sequence[Any] | None) -> dict[str, Any]:
    layout, device_of = _layout(plan, "a device map")
    for is_used, feature, remedy in (
        (plan.replica_devices, "replicas", "Place again with replicas=1"),
        (plan.microbatches > 1, "micro-batches", "Place again with microbatches=1, or use to_split_spec()"),
        (
            len({layout.hosts[d] for d in device_of.values()}) > 1,
            "several hosts",
            "Place on one host's devices",
        ),
    ):
        if is_used:
            raise LaplacerError(f"the plan uses {feature}, which a device map cannot express. {remedy}.")
    if devices is not None and (isinstance(devices, str) or len(devices) != plan.num_devices):
        raise LaplacerError(f"devices = {devices!r}. List one for each of the plan's {plan.num_devices}.")
    return {module: device if devices is None else devices[device] for module, device in device_of.items()}


def stages(plan: PlanData) -> dict[int, list[str]]:
    """The device and the module calls of each pipeline stage, in order."""
    layout, device_of = _layout(plan, "a split spec")
    runs = [(device, list(run)) for device, run in groupby(layout.calls, device_of.__getitem__)]
    stage_of = {module: stage for stage, (_, run) in enumerate(runs) for module in run}
    for tie in layout.ties:
        if len({stage_of[module] for module in tie if module in stage_of}) > 1:
            raise LaplacerError(
                f"{tie[0]!r} and {tie[-1]!r} share a tied weight but fall in different stages, where "
                "torch.distributed.pipelining would give it wrong gradients. Untie the weight, or use "
                "to_device_map() or laplacer.apply."
            )
    by_device: dict[int, list[str]] = {}
    for device, run in runs:
        if by_device.setdefault(device, run) is not run:
            raise LaplacerError(
                f"the forward pass returns to device {device} at {run[0]!r}, and a split spec gives each "
                'one stage. Place with placer="contiguous", or use to_device_map() or laplacer.apply.'
            )
    return by_device or {int(plan.devices[0]): []}


def split_spec(plan: PlanData) -> dict[str, Any]:
    runs = list(stages(plan).values())
    from torch.distributed.pipelining import SplitPoint

    spec, calls = {}, Counter(module for run in runs for module in run)
    for before, after in pairwise(runs):  # a split point cuts at every call of its module
        if calls[after[0]] == 1:
            spec[after[0]] = SplitPoint.BEGINNING
        elif calls[before[-1]] == 1 and before[-1] not in spec:
            spec[before[-1]] = SplitPoint.END
        else:
            raise LaplacerError(
                f"a stage begins at {after[0]!r}, which is called more than once, so no split point marks "
                "that place alone. Wrap its calls in one module, or use to_device_map() or laplacer.apply."
            )
    return spec
