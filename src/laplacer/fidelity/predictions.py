"""What laplacer predicts for each published measurement."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from laplacer.cost.op_times import op_times
from laplacer.errors import LaplacerError
from laplacer.fidelity import collectives
from laplacer.fidelity.data_files import TEST, TRAIN
from laplacer.fidelity.example_ops import seconds_of
from laplacer.fidelity.kernels import Timing
from laplacer.fidelity.loop_memory import output_ops, peak_in_loop
from laplacer.fidelity.steps import Step, Workload
from laplacer.placers import place
from laplacer.problem import Cluster, Graph
from laplacer.problem.kinds import read_gpu_name, suggest_kind
from laplacer.sources.options import with_optimizer

_PARAMETER_TOLERANCE = 0.02


class Comparison(NamedTuple):
    quantity: str  # one of those below
    family: str
    source: str
    split: str
    gpu: str
    case: str
    measured: float  # seconds or bytes
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


STEP_TIME, PEAK_MEMORY = "step time", "peak memory"
KERNEL_TIME, COLLECTIVE_TIME = "kernel time", "collective time"
STRATEGY_TIME, STRATEGY_MEMORY = "step time under a strategy", "peak memory under a strategy"


@cache
def cluster_of(gpu: str) -> Cluster:
    """One such GPU, with room for any model: the measured run did fit."""
    if (known := read_gpu_name(gpu)) is None:
        raise LaplacerError(f"the GPU {gpu!r} is not known. Drop its rows. {suggest_kind(gpu)}")
    return Cluster([known.device_entry()], name=gpu).with_memory(2.0**50)


def traced_steps(
    steps: Iterable[Step],
    cache: Path | None,
    skipped: Counter[str],
    track: Callable[[Any], Iterable[Any]] = iter,
) -> Iterator[tuple[Step, Graph]]:
    """Each step with its graph. `skipped` counts the others, by the reason."""
    from laplacer.fidelity.models import traced  # it imports torch

    alike: dict[Workload, list[Step]] = {}
    for step in steps:
        alike.setdefault(step.workload, []).append(step)
    for workload, measured in track(alike.items()):
        try:
            graph = traced(workload, cache)
        except ImportError:
            skipped[f"{workload.library} cannot be imported"] += len(measured)
            continue
        except Exception:  # each library refuses an unknown model or size in its own way
            skipped[f"{workload.library} no longer builds the model, or it cannot be traced"] += len(measured)
            continue
        for step in measured:
            if step.parameters and abs(graph.info["parameters"] / step.parameters - 1) > _PARAMETER_TOLERANCE:
                skipped["the model has changed since it was measured"] += 1
                continue
            seconds = _unfused_loss_seconds(graph, step) if step.compiled and step.has_eager_loss else 0.0
            if step.evaluations:
                forward = _as_run(traced(workload._replace(training=False), cache), step)
                seconds += step.evaluations * place(forward, cluster_of(step.gpu), "single").step_time
            outputs = output_ops(traced(workload._replace(training=False), cache)) if step.peak_bytes else ()
            completed = step._replace(other_seconds=seconds, outputs=outputs)
            yield completed, with_optimizer(_as_run(graph, step), step.optimizer)


def _as_run(graph: Graph, step: Step) -> Graph:
    return replace(graph, info={**graph.info, "tf32": step.tf32, "compiled": step.compiled})


def _unfused_loss_seconds(graph: Graph, step: Step) -> float:
    """The extra time of a cross-entropy that runs outside `torch.compile`.

    It is added by hand, because a graph is timed either all compiled or all eager.
    """
    is_loss = [name.startswith(("_log_softmax", "nll_loss")) for name in graph.op_types]
    eager, fused = (
        op_times(_as_run(graph, each), cluster_of(step.gpu)).seconds[is_loss].sum()
        for each in (step._replace(compiled=False), step)
    )
    return float(eager - fused)


def compare_step(step: Step, graph: Graph) -> Iterator[Comparison]:
    cluster, workload = cluster_of(step.gpu), step.workload
    plan = place(graph, cluster, "single")
    seconds = plan.step_time + plan.optimizer_time * bool(step.optimizer)
    seconds += step.upload_seconds + step.other_seconds
    words = [workload.model, "training" if workload.training else "inference"]
    words += [f"{workload.batch}x{workload.length}", workload.autocast or workload.dtype, workload.attention]
    words += (
        ["channels_last"] * workload.channels_last + ["compiled"] * step.compiled + ["tf32"] * bool(step.tf32)
    )
    labels = step.family, step.source, step.split, cluster.devices[0].kind, " ".join(words)
    yield Comparison(STEP_TIME, *labels, step.seconds, seconds)
    if step.peak_bytes:
        peak = peak_in_loop(graph, cluster, plan, step.outputs)
        yield Comparison(PEAK_MEMORY, *labels, step.peak_bytes, peak)


def compare_kernels(timings: Sequence[Timing]) -> Iterator[Comparison]:
    for gpu in dict.fromkeys(timing.gpu for timing in timings):
        own, cluster = [timing for timing in timings if timing.gpu == gpu], cluster_of(gpu)
        seconds = iter(seconds_of([op for timing in own for op in timing.ops], cluster).tolist())
        for timing in own:
            first = timing.ops[0]
            shapes = ("x".join(map(str, operand.shape)) for operand in first.operands)
            case = " ".join([first.op_type, first.operands[0].dtype, *shapes])
            labels = timing.family, timing.source, timing.split, cluster.devices[0].kind, case
            yield Comparison(KERNEL_TIME, *labels, timing.seconds, sum(next(seconds) for _ in timing.ops))


def compare_collectives(data: Path) -> Iterator[Comparison]:
    """Compare the collectives of 1 MiB or more, on those machines that their sources describe in full."""
    for row in collectives.compare(data) if (data / "collectives").is_dir() else ():
        if row.nbytes >= 2**20 and not row.caveat:
            family = row.collective.replace("_", "-") + (", between hosts" if row.hosts > 1 else "")
            labels = family, row.source, TRAIN if row.is_fitted else TEST, row.gpu
            case = f"{row.nbytes:.0f} bytes on {row.ranks} ranks"
            yield Comparison(COLLECTIVE_TIME, *labels, case, row.measured_seconds, row.predicted_seconds)
