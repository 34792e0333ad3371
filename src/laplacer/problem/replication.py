"""What a plan says about its replicas: how gradients are reduced, the checks, and the words."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import ConfigDict, Field, with_config

from laplacer.errors import LaplacerError
from laplacer.problem.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from laplacer.problem.plan import Plan

# The kinds of plan that `replicas="auto"` compares, as `details["best_by_kind"]` names them.
KINDS = {
    "data_parallel": "plain data parallelism",
    "mixed": "replicas of a placement",
    "placement": "placement without replicas",
}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Reduction:
    """Each device's gradients are all-reduced in buckets of this size, as `collectives.Algorithm` says."""

    bucket_bytes: Annotated[int, Field(ge=1, le=2**62)]
    algorithm: Literal["binomial", "knomial", "hierarchical", "ring"]
    radix: Annotated[int, Field(ge=2)] = 2
    segment_bytes: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None


def check_replica_devices(plan: "Plan") -> None:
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
    if strangers := set(plan.devices.tolist()) - set(rows[0]):
        raise LaplacerError(f"an op is on device {min(strangers)}. Use the first replica's: {rows[0]}.")


def replica_lines(plan: "Plan") -> list[str]:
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


def replica_advice(plan: "Plan") -> list[str]:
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
