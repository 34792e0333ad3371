"""The plan file: JSON, with one op a line."""

import json
from dataclasses import asdict
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import ints
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.exports import check_layout
from laplacer.problem.files import (
    Column,
    PathLike,
    Record,
    check_version,
    located,
    read_json,
    to_json,
    validate,
    write_atomic,
)
from laplacer.problem.graph_data import MAX_OPS, check_op_count
from laplacer.problem.plan_data import ModuleLayout, PlanData, Progress
from laplacer.problem.replication import Reduction
from laplacer.problem.strategy import Strategy
from laplacer.problem.strategy_results import Alternative, Generation, MemoryParts, StrategyLayout
from laplacer.problem.units import Amount

FORMAT, VERSION = "laplacer-plan", 2
_Device = Annotated[int, Field(ge=0, lt=MAX_DEVICES)]
_PER_DEVICE = (
    "timeline_peak_memory",
    "busy_seconds",
    "host_seconds",
    "device_memory",
    "device_reserve",
    "device_kinds",
)


@with_config(ConfigDict(extra="forbid"))
class _PlacedOp(TypedDict):
    name: str
    device: _Device
    microbatch: NotRequired[Annotated[int, Field(ge=0, lt=MAX_OPS)]]


class _PlanFile(Record):
    step_time: Amount
    lower_bound: Amount
    peak_memory: Column[Amount] = Field(min_length=1, max_length=MAX_DEVICES)
    microbatches: Annotated[int, Field(ge=1, le=MAX_OPS)] = 1
    replica_devices: Column[Column[_Device]] | None = None
    reduction: Reduction | None = None
    modules: ModuleLayout | None = None
    strategy: Strategy | None = None
    layout: StrategyLayout | None = None
    alternatives: Column[Alternative] = Field([])
    memory_parts: Column[MemoryParts] = Field([])
    generation: Generation | None = None
    timeline_peak_memory: Column[Amount] = Field([])
    busy_seconds: Column[Amount] = Field([])
    device_memory: Column[Amount] = Field([])
    device_reserve: Column[Amount] = Field([])
    device_kinds: Column[str] = Field([])
    host_seconds: Column[Amount] = Field([])
    processes: Literal["one", "per_device"] | None = None
    optimizer_time: Amount = 0.0
    typical_error: Amount | None = None
    single_device_time: Amount | None = None
    cost_model: str = "stream"
    placer: str = ""
    seed: int | None = None
    search_seconds: Amount = 0.0
    evaluations: int = 0
    interrupted: bool = False
    curve: Column[Progress] = Field([])
    details: dict[str, Any] = Field({})
    versions: dict[str, str] = Field({})
    graph_name: str = ""
    graph_fingerprint: str = ""
    graph_info: dict[str, Any] = Field({})
    cluster_name: str = ""
    cluster_fingerprint: str = ""
    ops: Column[_PlacedOp] = Field(min_length=1)


def read_plan(path: PathLike) -> PlanData:
    data = read_json(path)
    with located(path):
        data = check_version(data, FORMAT, VERSION)
        if isinstance(ops := data.get("ops"), list):
            check_op_count(len(ops))
        content = dict(validate(_PlanFile, data))
        ops = content.pop("ops")
        plan = PlanData(
            op_names=tuple(op["name"] for op in ops),
            devices=ints([op["device"] for op in ops]),
            microbatch=ints([op.get("microbatch", 0) for op in ops]),
            **content,
        )
        _check_consistent(plan)
        _check_replica_devices(plan)
        check_layout(plan)
        _check_strategy(plan)
    return plan


def _entries_per_op(plan: PlanData) -> int:
    """How often each op is listed."""
    return 1 if plan.strategy else plan.microbatches


def _check_consistent(plan: PlanData) -> None:
    for key in _PER_DEVICE:
        if len(getattr(plan, key)) not in (0, plan.num_devices):
            raise LaplacerError(f"{key} needs one entry for each of the {plan.num_devices} devices.")
    entries_per_op = _entries_per_op(plan)
    seen, ops = set(), zip(plan.op_names, plan.devices.tolist(), plan.microbatch.tolist(), strict=True)
    for row, (name, device, part) in enumerate(ops):
        if device >= plan.num_devices:
            raise LaplacerError(f"ops[{row}] is on device {device}. Use 0 to {plan.num_devices - 1}.")
        if part >= entries_per_op:
            raise LaplacerError(f"ops[{row}] is in micro-batch {part}. Use 0 to {entries_per_op - 1}.")
        if (name, part) in seen:
            raise LaplacerError(f"ops[{row}] lists {name!r} again. List each op once per micro-batch.")
        seen.add((name, part))
    if len(seen) != len(set(plan.op_names)) * entries_per_op:
        raise LaplacerError(f"some op is not listed {entries_per_op} times. List it once per micro-batch.")


def _check_replica_devices(plan: PlanData) -> None:
    rows = plan.replica_devices
    if rows is None:
        return
    if not rows or len({len(row) for row in rows}) > 1:
        raise LaplacerError("replica_devices needs one list for each replica, all of one length.")
    seen: set[int] = set()
    for device in (device for row in rows for device in row):
        if device in seen or device >= plan.num_devices:
            raise LaplacerError(
                f"replica_devices lists device {device}{' twice' * (device in seen)}. "
                f"Use each of 0 to {plan.num_devices - 1} at most once."
            )
        seen.add(device)
    if unknown := set(plan.devices.tolist()) - set(rows[0]):
        raise LaplacerError(f"an op is on device {min(unknown)}. Use the first replica's: {rows[0]}.")


def _check_strategy(plan: PlanData) -> None:
    if plan.strategy is None and plan.layout is None:
        return
    remedy = "Place the graph again, with the strategy that you want."
    if plan.layout is None or plan.strategy is None or None in (given := asdict(plan.strategy)).values():
        raise LaplacerError(f"a strategy needs all of its fields, and a layout. {remedy}")
    stages, rows = plan.layout.devices, [row for stage in plan.layout.devices for row in stage]
    used = {device for row in rows for device in row if 0 <= device < plan.num_devices}
    for is_right, fault in (
        (len(stages) == len(plan.memory_parts or stages) == given["pipeline"], "pipeline"),
        ({len(stage) for stage in stages} == {given["data"]}, "data"),
        (
            {len(row) for row in rows} == {given["tensor"]} and len(used) == len(rows) * given["tensor"],
            "tensor",
        ),
        (sum(given["stage_blocks"]) == len(plan.layout.blocks), "stage_blocks"),
        (len(given["stage_blocks"]) == given["pipeline"] * given["virtual_stages"], "virtual_stages"),
        (given["data"] % given["shard_size"] == 0, "shard_size"),
    ):
        if not is_right:
            raise LaplacerError(f"strategy.{fault} = {given[fault]} does not agree with the layout. {remedy}")


def write_plan(plan: PlanData, path: PathLike) -> None:
    header = {"format": FORMAT, "version": VERSION}
    header |= {key: getattr(plan, key) for key in _PlanFile.model_fields if key != "ops"}
    for key in ("reduction", "modules", "strategy", "layout", "generation"):
        header[key] = getattr(plan, key) and asdict(getattr(plan, key))
    for key in ("alternatives", "memory_parts"):
        header[key] = list(map(asdict, getattr(plan, key))) or None
    lines = [f' "{key}": {to_json(value)},' for key, value in header.items() if value is not None]
    row = '{{"name": {}, "device": {}' + ', "microbatch": {}' * (_entries_per_op(plan) > 1) + "}}"
    ops = [
        row.format(json.dumps(name), device, part)
        for name, device, part in zip(
            plan.op_names, plan.devices.tolist(), plan.microbatch.tolist(), strict=True
        )
    ]
    write_atomic(path, "\n".join(["{", *lines, ' "ops": [', "  " + ",\n  ".join(ops), " ]", "}", ""]))
