"""What would make a job fit. Every suggestion was tried under the memory rule."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.placers.strategies.options import Options, offload_choices
from laplacer.placers.strategies.search import worth_trying
from laplacer.placers.strategies.stages import StageChooser
from laplacer.problem import Cluster, Strategy
from laplacer.problem.hardware import MAX_DEVICES
from laplacer.problem.strategy import given_fields
from laplacer.problem.strategy_summary import describe

_SHORTEST = 64  # tokens. A shorter sequence is no longer the same job
_DEGREES = ("data", "tensor", "pipeline")


def first_fit(job: Job, given: Strategy) -> Strategy | None:
    """The first strategy found that fits in memory. Its time is not simulated."""
    for offload in offload_choices(given):
        options = Options(job, given, offload)
        meshes = (devices for degrees in options.degrees for devices in options.meshes(degrees))
        for way in (way for devices in meshes for ways in worth_trying(options, devices) for way in ways):
            chooser = StageChooser(RankTimes(job, way), given)
            if not chooser.is_hopeless() and (stages := next(chooser.options(), None)):
                return way.with_stages(stages)
    return None


def remedies(job: Job, given: Strategy) -> str:
    """The smallest change of each kind that makes the job fit, as a sentence."""
    kinds = (_other_fields, _smaller_batch, _shorter_sequence, _more_devices)
    found = [change for kind in kinds if (change := next(kind(job, given), None))]
    if not found:
        return f"No other strategy, batch or length fits, nor would {MAX_DEVICES:,} such devices."
    return f"It fits with {'; or with '.join(found)}."


def strategy_remedy(job: Job) -> str:
    """A sentence on what a strategy would do for a job that did not fit without one."""
    if fitting := first_fit(job, Strategy()):
        return f"It fits with strategy=auto, for example as {describe(fitting)}."
    return f"No strategy fits either. With strategy=auto: {remedies(job, Strategy())}"


def _other_fields(job: Job, given: Strategy) -> Iterator[str]:
    """Changes to the given fields that fit: single fields first, and of those the degrees last."""
    fields = given_fields(given)
    for key in sorted(fields, key=lambda key: (key == "offload", key in _DEGREES)):
        kept = Strategy(**{"offload": False, **fields, key: None})
        if (fitting := first_fit(job, kept)) and getattr(fitting, key) != fields[key]:
            value = getattr(fitting, key)
            typed = f"[{','.join(map(str, value))}]" if key == "stage_blocks" else str(value).lower()
            yield f"strategy.{key}={typed}"
    if fields and (fitting := first_fit(job, Strategy())):
        yield f"another strategy, such as {describe(fitting)}"


def _halvings(size: int, least: int) -> Iterator[int]:
    factor = 2
    while size % factor == 0 and size // factor >= least:
        yield factor
        factor *= 2


def _smaller_batch(job: Job, given: Strategy) -> Iterator[str]:
    for factor in _halvings(job.batch, (given.data or 1) * (given.microbatch_size or 1)):
        if first_fit(replace(job, fewer=factor), given):
            yield f"batch_size={job.batch // factor}"


def _shorter_sequence(job: Job, given: Strategy) -> Iterator[str]:
    """Activations shrink at least as fast as the length, which is how they are counted here."""
    length = job.graph.info.get("sequence_length")
    for factor in _halvings(length, _SHORTEST) if isinstance(length, int) else ():
        if first_fit(replace(job, shorter=factor), given):
            yield f"sequence_length={job.graph.info['sequence_length'] // factor}"


def _more_devices(job: Job, given: Strategy) -> Iterator[str]:
    """Multiples of the cluster on which the job fits. Any links will do, since only memory counts."""
    cluster, factor = job.cluster, 2
    while cluster.num_devices * factor <= MAX_DEVICES:
        devices = [asdict(device) | {"count": factor, "host": ""} for device in cluster.devices]
        larger = Cluster(devices, {"bandwidth": 1e10})
        if fitting := first_fit(replace(job, cluster=larger), replace(given, data=None, shard_size=None)):
            degree = f" and strategy.data={fitting.data}" * (given.data not in (None, fitting.data))
            yield f"{larger.num_devices} such devices{degree}"
        factor *= 2
