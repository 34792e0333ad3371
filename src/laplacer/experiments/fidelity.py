"""Experiment `fidelity`: predictions beside the published measurements in a data folder."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from laplacer.errors import LaplacerError, suggest
from laplacer.fidelity.kernels import read_timings
from laplacer.fidelity.predictions import (
    Comparison,
    compare_collectives,
    compare_kernels,
    compare_step,
    traced_steps,
)
from laplacer.fidelity.steps import TRANSFORMERS, Step, read_steps
from laplacer.fidelity.sweep_predictions import compare_run, simulated_runs
from laplacer.fidelity.sweeps import read_runs
from laplacer.problem.files import Record, as_path

_REMEDY = "Give data=<folder>, with kernels/, models/, sweeps/ or collectives/, as in docs/op-times.md."


class FidelityExperiment(Record):
    kind: Literal["fidelity"]
    about: str = ""
    sources: list[str] | None = None
    share: Annotated[float, Field(ge=0, le=1)] = 1.0
    cache: str | None = None


class Results(NamedTuple):
    comparisons: list[Comparison]
    skipped: Counter[str]  # measured steps, by the reason


def is_fidelity_experiment(content: Any) -> bool:
    return isinstance(content, Mapping) and content.get("kind") == "fidelity"


def compare(
    experiment: FidelityExperiment, data: str | None, track: Callable[[Any], Iterable[Any]] = iter
) -> Results:
    if data is None:
        raise LaplacerError(f"data is missing. {_REMEDY}")
    folder = as_path(data)
    timings, steps = read_timings(folder / "kernels"), read_steps(folder / "models")
    collectives, runs = list(compare_collectives(folder)), read_runs(folder / "sweeps")
    if not (present := {one.source for listed in (timings, steps, collectives, runs) for one in listed}):
        raise LaplacerError(f"{folder} holds no measurements. {_REMEDY}")
    wanted = experiment.sources or present
    if unknown := [name for name in wanted if name not in present]:
        raise LaplacerError(f"{folder} has no source {unknown[0]!r}. {suggest(unknown[0], sorted(present))}")
    results = Results([], Counter())
    steps = [step for step in steps if step.source in wanted and _is_sampled(step, experiment.share)]
    cache = as_path(experiment.cache) if experiment.cache else None
    for step, graph in traced_steps(steps, cache, results.skipped, track):
        results.comparisons.extend(compare_step(step, graph))
    if runs := [run for run in runs if run.source in wanted]:
        for run, simulated in simulated_runs(runs, cache, results.skipped, track):
            results.comparisons.extend(compare_run(run, simulated))
    results.comparisons.extend(compare_kernels([timing for timing in timings if timing.source in wanted]))
    results.comparisons.extend(one for one in collectives if one.source in wanted)
    if not results.comparisons:
        reason = next(iter(results.skipped), f"share = {experiment.share} leaves no model")
        raise LaplacerError(f"nothing could be compared: {reason}. Mend that, or name other sources.")
    return results


def _is_sampled(step: Step, share: float) -> bool:
    return step.family == TRANSFORMERS or zlib.crc32(step.workload.model.encode()) < share * 2**32
