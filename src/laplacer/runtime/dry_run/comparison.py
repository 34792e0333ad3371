"""A dry run's figures for each stage or device, beside the plan's."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from laplacer.cost.step_model import StepModel
from laplacer.cost.strategies.plan import step_of
from laplacer.cost.strategies.traffic import traffic_of
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.units import format_bytes
from laplacer.runtime.dry_run.rank import RankRun, generates, one_twin, run_rank
from laplacer.sources.example import Example
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.torch_internals import DataDependentOutputException, DynamicOutputShapeException

PEAK, TRAFFIC = "peak memory", "communicated"
_AXES = ("pipeline", "data", "tensor")
_FEW_BYTES = 64  # such as a loss, which no plan counts


class Figure(NamedTuple):
    run: float
    planned: float | None

    @property
    def difference(self) -> float | None:
        """How far the run is above the plan, as a share of the plan's figure."""
        return self.run / self.planned - 1 if self.planned else None


class Comparison(NamedTuple):
    """One stage's or device's figures, in bytes. Each dict begins with its total."""

    title: str
    memory: dict[str, Figure]
    traffic: dict[str, Figure]


@dataclass(frozen=True)
class DryRun:
    devices: list[Comparison]
    notes: list[str]

    def __str__(self) -> str:
        lines = [f"{'Dry run on fake tensors':<36}{'run':>12}{'plan':>12}"]
        for device in self.devices:
            lines.append(device.title)
            for name, figure in (*device.memory.items(), *device.traffic.items()):
                planned = "" if figure.planned is None else format_bytes(figure.planned)
                difference = "" if figure.difference is None else f"{figure.difference:+.1%}"
                label = f"  {name}" if name in (PEAK, TRAFFIC) else f"    {name}"
                lines.append(
                    f"{label:<36}{format_bytes(figure.run):>12}{planned:>12}{difference:>10}".rstrip()
                )
        return "\n".join(lines + self.notes)


def dry_run(example: Example, plan: Plan, graph: Graph, cluster: Cluster) -> DryRun:
    """Run one step of the plan on fake tensors, and compare its memory and traffic with the plan's.

    `example` has the model behind `graph`. It needs no values for its weights or its inputs.
    """
    call, info = Call.of(example.model, example.args, example.kwargs), plan.graph_info
    try:
        with one_twin():
            devices = (_of_stages if plan.strategy else _of_devices)(example, call, plan, graph, cluster)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise LaplacerError(
            f"a dry run has no values, and {graph.name} needs them for {error.func}. Try it on real devices."
        ) from None
    has_cache = generates(plan, example.model)
    notes = [
        note
        for applies, note in (
            (info.get("compiled"), "Nothing was compiled, so the run keeps more activations than planned."),
            (
                has_cache,
                "One token was generated. The run's activations include the prompt's key-value cache.",
            ),
            (
                info.get("new_tokens") and not has_cache,
                "This plan cannot generate, so the run is one forward pass, without a key-value cache.",
            ),
        )
        if applies
    ]
    return DryRun(devices, notes)


def _of_stages(example: Example, call: Call, plan: Plan, graph: Graph, cluster: Cluster) -> list[Comparison]:
    step = step_of(plan, graph, cluster)
    devices, traffic, found = step.way.devices, traffic_of(step), []
    ranks = np.searchsorted(np.unique(devices), devices)
    for number, (rank, parts) in enumerate(zip(ranks[:, 0, 0].tolist(), plan.memory_parts, strict=True)):
        run, sent = run_rank(example.model, call, plan, rank, ranks.size), Counter[str]()
        for (kind, group), nbytes in run.traffic.items():
            places = np.argwhere(np.isin(ranks, group))
            sent[_label(kind, _AXES[np.ptp(places, axis=0).astype(bool).argmax()])] += nbytes
        planned = {_label(kind, axis): float(own[number]) for (axis, kind), own in traffic.items()}
        title = (
            f"pipeline rank {number}, on device {devices[number, 0, 0]}" if len(ranks) > 1 else "each device"
        )
        found.append(Comparison(title, _memory(run, parts.total, asdict(parts)), _traffic(sent, planned)))
    return found


def _of_devices(example: Example, call: Call, plan: Plan, graph: Graph, cluster: Cluster) -> list[Comparison]:
    """Compare each device of the first replica. Each is run as a rank of its own."""
    model, assignment, order = StepModel.of_plan(plan, graph, cluster)
    tasks, found = model.lowered.tasks(assignment, order, plan.reduction), []
    copies, buckets = tasks.copies, tasks.collectives
    for column in np.unique(tasks.device).tolist():
        device = int(tasks.grid[0, column])
        run, sent = run_rank(example.model, call, plan, device, plan.num_devices), Counter[str]()
        for (kind, _), nbytes in run.traffic.items():
            sent[_label(kind)] += nbytes
        planned = {
            _label("send"): float(tasks.graph.tensor_bytes[copies.tensor[copies.source == column]].sum()),
            _label("all_reduce"): float(buckets.nbytes[buckets.device == column].sum()),
        }
        memory = _memory(run, float(plan.peak_memory[device]), {})
        found.append(Comparison(f"device {device}", memory, _traffic(sent, planned)))
    return found


def _label(kind: str, axis: str = "") -> str:
    return f"{axis} {kind.replace('_', '-')}".strip()


def _memory(run: RankRun, total: float, planned: dict[str, float]) -> dict[str, Figure]:
    parts = {name: Figure(nbytes, planned.get(name)) for name, nbytes in asdict(run.memory).items()}
    return {PEAK: Figure(run.memory.total, total)} | {name: own for name, own in parts.items() if any(own)}


def _traffic(sent: Counter[str], planned: dict[str, float]) -> dict[str, Figure]:
    figures = {name: Figure(sent[name], planned.get(name, 0.0)) for name in sorted({*sent, *planned})}
    figures = {name: own for name, own in figures.items() if own.planned or own.run > _FEW_BYTES}
    total = Figure(sum(own.run for own in figures.values()), sum(planned.values()))
    return {TRAFFIC: total} | figures if figures else {}
