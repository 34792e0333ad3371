"""What a plan assumes of the host, in words."""

from laplacer.problem.plan_data import PlanData
from laplacer.problem.units import format_seconds

_HOST_BOUND = 0.8  # of the step time
_DEVICE_BOUND = 0.9  # a device that is this busy limits the step, however busy the host is


def busiest_thread(plan: PlanData) -> float:
    """The seconds that it spends issuing ops."""
    return sum(plan.host_seconds) if plan.processes == "one" else max(plan.host_seconds, default=0.0)


def host_lines(plan: PlanData) -> list[str]:
    if not plan.host_seconds:
        return []
    way = "one process for all devices" if plan.processes == "one" else "a process for each device (torchrun)"
    return [f"  host         {way}; issuing ops takes {format_seconds(busiest_thread(plan))}"]


def host_notes(plan: PlanData) -> list[str]:
    if not plan.host_seconds or busiest_thread(plan) < _HOST_BOUND * plan.step_time:
        return []
    if max(plan.busy_seconds, default=0.0) >= _DEVICE_BOUND * plan.step_time:
        return []
    note = "The host limits the step: Python takes about as long to issue the ops as the GPUs to run them."
    if plan.processes == "one" and plan.num_devices > 1:
        return [f"{note} Under torchrun each device has its own: place with processes=per_device."]
    return [f"{note} A larger batch would cost little more time."]
