"""What laplacer predicts for each published run of a large job."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.step import StrategyStep
from laplacer.errors import LaplacerError
from laplacer.fidelity.data_files import TEST, TRAIN
from laplacer.fidelity.predictions import STRATEGY_MEMORY, STRATEGY_TIME, Comparison
from laplacer.fidelity.steps import Workload
from laplacer.fidelity.sweeps import FITTED_SOURCE, Machines, Run
from laplacer.lowering.strategies.rules import check_strategy
from laplacer.placers import Budget
from laplacer.placers.strategies.search import StrategySearch
from laplacer.problem import Cluster
from laplacer.problem.hardware import NVLINK_LATENCY
from laplacer.problem.machines import HOST_SIZE
from laplacer.problem.strategy_summary import describe
from laplacer.sources import load_cluster
from laplacer.sources.options import with_optimizer

_MOST_TOKENS = 2**26  # of a trace, which works out a real mask for them


@cache
def cluster_of(machines: Machines, hosts: int) -> Cluster:
    """With room for any model: the measured run did fit."""
    preset = load_cluster(f"{hosts * HOST_SIZE}x{machines.gpu}", network=machines.network).to_dict()
    own = {"memory_bandwidth": machines.memory_bandwidth} if machines.memory_bandwidth else {}
    preset["devices"] = [entry | own | {"memory": 2.0**50, "reserve": 0} for entry in preset["devices"]]
    if machines.link:
        preset["devices"] = [entry | {"count": machines.host_size} for entry in preset["devices"]]
        preset |= {"links": [], "link": {"bandwidth": machines.link, "latency": NVLINK_LATENCY}}
        preset["network"] |= {"cards": machines.host_size}
    return Cluster(**preset)


def simulated_runs(
    runs: Sequence[Run],
    cache: Path | None,
    skipped: Counter[str],
    track: Callable[[Any], Iterable[Any]] = iter,
) -> Iterator[tuple[Run, StrategyStep]]:
    """As `place` would, but a model is traced once, at a batch of which all of its runs' are a part."""
    from laplacer.fidelity.models import traced  # it imports torch

    hosts = Counter[Machines]()
    for run in runs:
        hosts[run.machines] = max(hosts[run.machines], math.ceil(run.devices / run.machines.host_size), 2)
    for workload, own in track(_by_trace(runs)):
        try:
            graph = with_optimizer(traced(workload, cache), "fused_adamw")
        except ImportError:
            skipped[f"{workload.library} cannot be imported"] += len(own)
            continue
        graphs = {each: replace(graph, info={**graph.info, "compiled": each}) for each in (False, True)}
        jobs: dict[object, Job] = {}
        for run in own:
            cluster, fewer = (
                cluster_of(run.machines, hosts[run.machines]),
                workload.batch // run.workload.batch,
            )
            job = jobs.setdefault((run.compiled, cluster, fewer), Job(graphs[run.compiled], cluster, fewer))
            if step := _simulated(job, run):
                yield run, step
            else:
                skipped["its strategy does not suit its model, such as more stages than blocks"] += 1


def _by_trace(runs: Sequence[Run]) -> list[tuple[Workload, list[Run]]]:
    """A batch of one shows no batch dimension, so every traced batch is even."""
    alike: dict[Workload, list[list[Run]]] = defaultdict(list)

    def batch_for(own: list[Run]) -> int:
        return math.lcm(2, *{run.workload.batch for run in own})

    for run in runs:
        groups = alike[run.workload._replace(batch=0)]
        if groups and batch_for([*groups[-1], run]) * run.workload.length <= _MOST_TOKENS:
            groups[-1].append(run)
        else:
            groups.append([run])
    return [(each._replace(batch=batch_for(own)), own) for each, groups in alike.items() for own in groups]


def _simulated(job: Job, run: Run) -> StrategyStep | None:
    try:
        check_strategy(job.graph, job.anatomy, job.cluster, run.strategy)
    except LaplacerError:
        return None
    (search := StrategySearch(job, run.strategy, Budget())).run()
    return next(iter(search.ranked()), None)


def compare_run(run: Run, step: StrategyStep) -> Iterator[Comparison]:
    """A case is the job, a colon, and its strategy."""
    work, gpu = run.workload, step.times.job.cluster.devices[0].kind
    job = f"{work.model} {work.batch}x{work.length} {work.autocast or work.dtype} on {run.devices} GPUs"
    case = f"{job}{' compiled' * run.compiled}: {describe(step.strategy)}"
    split, peaks = TRAIN if run.source == FITTED_SOURCE else TEST, step.memory.peaks
    yield Comparison(STRATEGY_TIME, run.source, run.source, split, gpu, case, run.seconds, step.seconds)
    if run.peak_bytes:  # no constant of memory is fitted
        peak = float(peaks[0] if run.peak_is_first_ranks else peaks.max())
        yield Comparison(STRATEGY_MEMORY, run.source, run.source, TEST, gpu, case, run.peak_bytes, peak)
