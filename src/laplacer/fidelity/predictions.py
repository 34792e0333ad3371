"""What laplacer predicts for each published measurement."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from laplacer.cost.gpu import optimizer_seconds
from laplacer.errors import LaplacerError
from laplacer.fidelity.steps import Step, Workload
from laplacer.problem import Cluster, Graph
from laplacer.problem.hardware import PCIE_BANDWIDTH
from laplacer.problem.kinds import read_gpu_name, suggest_kind

_PARAMETER_TOLERANCE = 0.02
_UPLOAD_BANDWIDTH = PCIE_BANDWIDTH[3]


@cache
def cluster_of(gpu: str) -> Cluster:
    """One such GPU, with room for any model: the measured run did fit."""
    if (known := read_gpu_name(gpu)) is None:
        raise LaplacerError(f"the GPU {gpu!r} is not known. Drop its rows. {suggest_kind(gpu)}")
    return Cluster([known.device_entry()], name=gpu).with_memory(2.0**50)


def traced_steps(
    steps: Iterable[Step], cache: Path | None, skipped: Counter[str]
) -> Iterator[tuple[Step, Graph]]:
    """Each step with its graph. `skipped` counts the others, by the reason."""
    from laplacer.fidelity.models import traced  # it imports torch

    alike: dict[Workload, list[Step]] = {}
    for step in steps:
        alike.setdefault(step.workload, []).append(step)
    for workload, measured in alike.items():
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
            else:
                yield step, replace(graph, info={**graph.info, "tf32": step.tf32, "compiled": step.compiled})


def seconds_beside(step: Step, graph: Graph, cluster: Cluster) -> float:
    """What the measurement includes and a plan's step time does not."""
    seconds = step.uploaded_bytes / _UPLOAD_BANDWIDTH
    if step.optimizer:
        sizes = graph.gradient_bytes.sum(), int(np.count_nonzero(graph.gradient_bytes))
        seconds += optimizer_seconds(
            cluster.devices[0], step.optimizer, *sizes, fused=step.is_optimizer_fused
        )
    return seconds
