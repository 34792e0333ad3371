"""A plan in words: what `print(plan)` shows."""

from itertools import groupby

import numpy as np

from laplacer.errors import printable
from laplacer.problem.batch_facts import batch_notes
from laplacer.problem.generation_summary import generation_lines
from laplacer.problem.host_summary import host_lines, host_notes
from laplacer.problem.plan_data import PlanData
from laplacer.problem.precision_summary import precision_lines
from laplacer.problem.replication import KINDS
from laplacer.problem.units import format_bytes, format_ranges, format_seconds

# Keys of `plan.details`.
UNTRIED = "untried"  # the choices that the budget left no time for, in words
BATCH_IS_SETTLED = "batch_is_settled"  # true if micro-batches were tried, or are impossible
_MOST_LISTED = 8  # devices. Past that, equal neighbours share a row


def summarize(plan: PlanData) -> str:
    lines = [
        f"{plan.graph_name or 'Plan'} on {plan.cluster_name or f'{plan.num_devices} devices'}",
        f"  step time    {format_seconds(plan.step_time)} (simulated, {plan.cost_model} model)",
        f"  lower bound  {describe_bound(plan)}",
    ]
    if plan.single_device_time and plan.step_time:
        speedup = plan.single_device_time / plan.step_time
        lines.append(
            f"  one device   {format_seconds(plan.single_device_time)} if it fitted (speed-up {speedup:.2f}x)"
        )
    if plan.optimizer_time:
        lines.append(f"  optimizer    {format_seconds(plan.optimizer_time)} more for the update")
    lines += _accuracy_lines(plan) + precision_lines(plan.graph_info, plan.device_kinds) + host_lines(plan)
    if plan.microbatches > 1:
        lines.append(f"  pipeline     {plan.microbatches} micro-batches")
    lines += _replica_lines(plan) + generation_lines(plan)
    return "\n".join([*lines, *search_lines(plan), "", *_device_table(plan), *_advice(plan)])


def search_lines(plan: PlanData) -> list[str]:
    effort = f"{plan.evaluations:,} evaluations in {plan.search_seconds:.1f} s"
    return [f"  search       {plan.placer}, {effort}{', interrupted' * plan.interrupted}"] * bool(plan.placer)


def _accuracy_lines(plan: PlanData) -> list[str]:
    if plan.typical_error is not None:
        return [f"  accuracy     typically within {plan.typical_error:.0%} of one such GPU's measured step"]
    return ["  accuracy     uncalibrated: no error is known for such a graph on such devices"]


def describe_bound(plan: PlanData) -> str:
    return (
        f"{format_seconds(plan.lower_bound)} (gap {plan.gap:.1%})" if plan.gap < np.inf else "none is known"
    )


def _device_table(plan: PlanData) -> list[str]:
    counts = np.bincount(plan.devices[plan.microbatch == 0], minlength=plan.num_devices)
    if plan.replica_devices:
        counts[np.array(plan.replica_devices)] = counts[plan.replica_devices[0]]
    rows = [f"  {'device':<16}{'ops':>8}{'load':>7}   peak memory"]

    def cells(device: int) -> tuple[int, str, str]:
        kind = plan.device_kinds[device] if plan.device_kinds else ""
        figures = f"{counts[device]:>8,}{load_of(plan, device):>7}   {memory_of(plan, device)}"
        return device * (plan.num_devices <= _MOST_LISTED), kind, figures

    for (_, kind, figures), equal in groupby(range(plan.num_devices), cells):
        rows.append(f"  {f'{format_ranges(equal)} {kind}':<16}{figures}")
    return rows


def load_of(plan: PlanData, device: int) -> str:
    return (
        f"{plan.busy_seconds[device] / plan.step_time:.0%}" if plan.busy_seconds and plan.step_time else "-"
    )


def memory_of(plan: PlanData, device: int) -> str:
    limit = f" of {format_bytes(plan.device_memory[device])}" if plan.device_memory else ""
    if plan.device_reserve and plan.device_reserve[device]:
        limit += f" (+ {format_bytes(plan.device_reserve[device])} reserve)"
    return format_bytes(plan.peak_memory[device]) + limit


def _advice(plan: PlanData) -> list[str]:
    notes = [
        f"Warning: if every copy started as early as simulated, device {device} would peak at "
        f"{format_bytes(peak)}, over its {format_bytes(limit)}. `laplacer.apply` holds copies back "
        "to fit, which may cost time."
        for device, (peak, limit) in enumerate(
            zip(plan.timeline_peak_memory, plan.device_memory, strict=False)
        )
        if peak > limit
    ]
    mostly_idle = plan.busy_seconds and sum(plan.busy_seconds) < 0.5 * plan.num_devices * plan.step_time
    notes += (on_the_batch := batch_notes(plan))
    is_plain = plan.microbatches == 1 and plan.cost_model == "stream" and not plan.replica_devices
    notes += (on_the_host := host_notes(plan))
    if mostly_idle and is_plain and not (on_the_batch or on_the_host or plan.details.get(BATCH_IS_SETTLED)):
        notes.append(
            "The devices are idle over half of the time. Try microbatches=auto to pipeline the batch."
        )
    notes += _replica_advice(plan) + budget_notes(plan)
    return ["", *notes] if notes else []


def budget_notes(plan: PlanData) -> list[str]:
    if not (isinstance(untried := plan.details.get(UNTRIED), list) and untried):
        return []
    return [
        f"The budget ran out before the search tried {printable('; '.join(map(str, untried)))}. "
        "A larger budget (budget.seconds or budget.evaluations) may find a faster plan."
    ]


def _replica_lines(plan: PlanData) -> list[str]:
    rows = plan.replica_devices
    if not rows:
        return []
    shown = ", ".join(map(str, rows[:8])) + ", ..." * (len(rows) > 8)
    lines = [f"  replicas     {len(rows)}, on devices {shown}"]
    if reduction := plan.reduction:
        radix = f" of radix {reduction.radix}" * (reduction.algorithm in ("knomial", "hierarchical"))
        cuts = f" and segments of {format_bytes(reduction.segment_bytes)}" if reduction.segment_bytes else ""
        buckets = f"in buckets of {format_bytes(reduction.bucket_bytes)}{cuts}"
        lines.append(f"  gradients    {reduction.algorithm} all-reduce{radix}, {buckets}")
        if isinstance(tail := plan.details.get("reduction_tail_seconds"), float):
            lines.append(f"               ends {format_seconds(tail)} after the last op")
    return lines


def _replica_advice(plan: PlanData) -> list[str]:
    """After `replicas="auto"`: which kind of plan won, and by how much."""
    found = plan.details.get("best_by_kind")
    found = found if isinstance(found, dict) else {}
    times = {KINDS[kind]: found[kind] for kind in KINDS if isinstance(found.get(kind), float)}
    if not times:
        return []
    best, *others = sorted(times, key=times.__getitem__)
    note = f"Best found: {best}." + "".join(
        f" With {kind}: {format_seconds(times[kind])}." for kind in others
    )
    if best == KINDS["data_parallel"] and plan.reduction:
        note += " The model needs no placement here: DistributedDataParallel does the same job."
    return [note]
