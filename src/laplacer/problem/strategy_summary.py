"""A plan with a strategy in words, for `print(plan)` and the report."""

from collections import defaultdict
from dataclasses import asdict, fields
from itertools import accumulate

from pydantic import BaseModel, PositiveInt

from laplacer.errors import escape_controls
from laplacer.problem.batch_facts import batch_notes
from laplacer.problem.files import located, validate
from laplacer.problem.generation_summary import generation_lines
from laplacer.problem.launch_summary import HostDevices, launch_notes
from laplacer.problem.plan_data import PlanData
from laplacer.problem.plan_summary import budget_notes, load_of, memory_of, search_lines
from laplacer.problem.precision_summary import precision_lines
from laplacer.problem.strategy import Strategy
from laplacer.problem.strategy_results import MemoryParts
from laplacer.problem.units import Amount, format_bytes, format_ranges, format_seconds

Rows = list[list[str]]  # a table, with its header first
_SHOWN_SHARE = 0.005  # of the time, from which a cause is listed


class Details(BaseModel):
    """What such a plan keeps in `plan.details`."""

    devices_by_host: list[HostDevices] = []
    samples: PositiveInt = 1
    share_of_peak: Amount = 0.0
    breakdown: dict[str, Amount] = {}  # seconds of a step and its update, by cause
    host_bytes: Amount = 0.0  # that offload needs of the fullest host
    notes: list[str] = []


def details_of(plan: PlanData) -> Details:
    with located("details"):
        return validate(Details, plan.details)


def host_devices(plan: PlanData) -> list[HostDevices]:
    """A plan that does not say where its devices are is taken to be for the first host."""
    if not plan.layout:
        return []
    used = sorted(device for stage in plan.layout.devices for row in stage for device in row)
    return details_of(plan).devices_by_host or [HostDevices(used, used)]


def describe(strategy: Strategy) -> str:
    """The strategy as `key=value` words, without the fields that have no effect."""
    is_sharded, is_piped = bool(strategy.zero), strategy.pipeline != 1
    shown = {
        **dict.fromkeys(("data", "tensor", "pipeline"), True),
        "zero": strategy.data != 1 or is_sharded,
        "shard_size": is_sharded and strategy.shard_size != strategy.data,
        "offload": strategy.offload,
        "sequence_parallel": strategy.sequence_parallel,
        "schedule": is_piped,
        "virtual_stages": strategy.virtual_stages != 1,
        "microbatch_size": True,
        "recompute": strategy.recompute != "none",
    }
    return " ".join(f"{key}={str(getattr(strategy, key)).lower()}" for key in filter(shown.get, shown))


def summarize_strategy(plan: PlanData) -> str:
    lines = [f"{plan.graph_name or 'Plan'} on {plan.cluster_name or f'{plan.num_devices} devices'}"]
    lines += [f"  {name:<13}{value}" for name, value in figures(plan)]
    lines += precision_lines(plan.graph_info, plan.device_kinds) + generation_lines(plan) + search_lines(plan)
    lines += ["", *_aligned(device_rows(plan))]
    if plan.alternatives:
        lines += ["", *_aligned(alternative_rows(plan))]
    return "\n".join([*lines, "", *notes(plan)])


def figures(plan: PlanData) -> list[tuple[str, str]]:
    assert plan.strategy
    details, info, seconds = details_of(plan), plan.graph_info, plan.step_time + plan.optimizer_time
    length = info["sequence_length"] if isinstance(info.get("sequence_length"), int) else 0
    rate, total = details.samples / (seconds or 1), sum(details.breakdown.values()) or 1
    rates = [f"{rate:,.2f} samples/s", *[f"{rate * length:,.0f} tokens/s"] * bool(length)]
    rates += [f"{details.share_of_peak:.0%} of peak FLOP/s"] * bool(details.share_of_peak)
    job = [f"training with {info.get('optimizer')}" if info.get("training") else "inference"]
    job += [f"a batch of {details.samples:,}" + f" × {length:,} tokens" * bool(length)]
    job += [f"LoRA of rank {info.get('lora_rank')}"] * bool(info.get("lora_rank"))
    causes = sorted(details.breakdown.items(), key=lambda cause: -cause[1])
    shares = [f"{name} {own / total:.0%}" for name, own in causes if own >= _SHOWN_SHARE * total]
    update = f", and {format_seconds(plan.optimizer_time)} for the update" * bool(plan.optimizer_time)
    parts = f" ({plan.microbatches:,} micro-batches in each replica)" * (plan.microbatches > 1)
    return [
        ("strategy", describe(plan.strategy) + parts),
        ("step time", f"{format_seconds(plan.step_time)}{update} (simulated)"),
        ("prefill" if plan.generation else "throughput", ", ".join(rates)),
        ("time goes to", escape_controls(", ".join(shares))),
        ("accuracy", "checked only against published runs of other engines (docs/strategies.md)"),
        ("job", escape_controls(", ".join(job))),
    ]


def device_rows(plan: PlanData) -> Rows:
    """Equal devices of one pipeline rank share a row."""
    assert plan.strategy and plan.layout
    counts, ranks = plan.strategy.stage_blocks or (), len(plan.layout.devices)
    starts, parts = [0, *accumulate(counts)], plan.memory_parts or [MemoryParts()] * ranks
    names = [each.name for each in fields(MemoryParts) if any(getattr(own, each.name) for own in parts)]
    rows = [["devices", "blocks", "load", *names, "peak memory"]]
    for rank, replicas in enumerate(plan.layout.devices):
        blocks = [
            block for stage in range(rank, len(counts), ranks) for block in range(*starts[stage : stage + 2])
        ]
        equal = defaultdict(list)
        for device in (device for replica in replicas for device in replica):
            equal[plan.device_kinds[device] if plan.device_kinds else "", memory_of(plan, device)].append(
                device
            )
        for (kind, memory), devices in equal.items():
            sizes = [format_bytes(asdict(parts[rank])[name]) for name in names]
            label = f"{format_ranges(devices)} {kind}"
            rows.append([label, format_ranges(blocks) or "-", load_of(plan, devices[0]), *sizes, memory])
    return rows


def alternative_rows(plan: PlanData) -> Rows:
    rows = [["next best", "prefill" if plan.generation else "with update", "peak memory", "why it lost"]]
    for other in plan.alternatives:
        seconds, reason = (
            format_seconds(other.step_time + other.optimizer_time),
            escape_controls(other.reason),
        )
        rows.append([describe(other.strategy), seconds, format_bytes(other.peak_memory), reason])
    return rows


def notes(plan: PlanData) -> list[str]:
    assert plan.layout
    details = details_of(plan)
    found = [*map(escape_controls, details.notes), *batch_notes(plan), *budget_notes(plan)]
    if details.host_bytes:
        found.append(
            f"Offload needs {format_bytes(details.host_bytes)} of a host's memory. Check that it has it."
        )
    if plan.layout.refusal:
        return [*found, f"This is only a prediction: {escape_controls(plan.layout.refusal)}."]
    return [*found, *launch_notes(host_devices(plan))]


def _aligned(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
