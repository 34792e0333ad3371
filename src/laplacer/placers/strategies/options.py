"""The values that a strategy's open fields may take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from laplacer.cost.strategies.job import Job
from laplacer.lowering.batch import most_parts
from laplacer.lowering.strategies.parallelism import Parallelism
from laplacer.lowering.strategies.rules import can_be_simulated, divisors, refusal, splits_by_position
from laplacer.lowering.strategies.schedules import LOOPED, Schedule
from laplacer.problem import Strategy
from laplacer.problem.arrays import Ints, ints
from laplacer.problem.batch_facts import splits_exactly

_VIRTUAL_STAGES = {"interleaved": (2, 3, 4, 8), "zero_bubble": (1, 2)}
_HOSTS_IN_A_SHARD_GROUP = (1, 8)  # for hybrid sharding
Value = TypeVar("Value")


class Degrees(NamedTuple):
    pipeline: int
    data: int
    tensor: int

    @property
    def devices(self) -> int:
        return self.pipeline * self.data * self.tensor


def offload_choices(given: Strategy) -> Sequence[bool]:
    """Offload is the last resort, as it is so slow."""
    return _among(given.offload, (False, True))


def _among(given: Value | None, usual: Sequence[Value]) -> Sequence[Value]:
    return usual if given is None else [given]


@dataclass(frozen=True, eq=False)
class Options:
    """Lists the strategies that agree with the `given` fields. Simpler ones come first, and so win a tie."""

    job: Job
    given: Strategy
    offload: bool

    @cached_property
    def _splits_exactly(self) -> bool:
        return splits_exactly(self.job.graph.info)

    @cached_property
    def degrees(self) -> list[Degrees]:
        """The degrees that are open, with those that use the most devices first."""
        job, given, count = self.job, self.given, self.job.cluster.num_devices
        layers, split = job.anatomy.layers, job.anatomy.split
        tensors = divisors(split.divisor) if split and not split.doubt else [1]
        datas = divisors(job.batch) if self._splits_exactly or given.microbatch_size else [1]
        most_stages = 1 if layers.no_pipeline or self.offload else len(layers.blocks)
        found = []
        for tensor, data in product(_among(given.tensor, tensors), _among(given.data, datas)):
            if (left := count // (tensor * data)) and data % (given.shard_size or 1) == 0:
                usual = divisors(len(given.stage_blocks)) if given.stage_blocks else divisors(left)
                pipelines = _among(given.pipeline, sorted({min(each, most_stages) for each in usual}))
                found += [Degrees(pipeline, data, tensor) for pipeline in pipelines if pipeline <= left]
        return sorted(found, key=lambda each: (-each.devices, each.pipeline, each.tensor))

    def meshes(self, degrees: Degrees) -> list[Ints]:
        """The meshes to try. A pipeline rank's devices are neighbours, and a tensor group's the nearest."""
        lines = self.job.device_orders
        sets = [np.sort(line[: degrees.devices].reshape(degrees.pipeline, -1)) for line in lines]
        sets += [each[::-1] for each in sets if len(lines) > 1]
        return list({each.tobytes(): ints(each.reshape(degrees)) for each in sets}.values())

    def ways(self, devices: Ints) -> Iterator[list[Parallelism]]:
        """The ways to use a mesh, in lists from the smallest micro-batch on.

        Those of one list compute the same, and differ only in their schedule and their sharding.
        """
        for ways in self._all_ways(devices):
            if ways := [way for way in ways if not (self._refusal(way) and self._has_runnable)]:
                yield ways

    def _refusal(self, way: Parallelism) -> str:
        return refusal(self.job.anatomy, way, self.given.recompute)

    @cached_property
    def _has_runnable(self) -> bool:
        """Whether the given fields leave anything that `apply` can run. If not, the plan only predicts."""
        lists = (ways for degrees in self.degrees for ways in self._all_ways(self.meshes(degrees)[0]))
        return any(not self._refusal(way) for ways in lists for way in ways)

    def _all_ways(self, devices: Ints) -> Iterator[list[Parallelism]]:
        job, (pipeline, data, tensor) = self.job, devices.shape
        sizes = divisors(job.batch // data) if self._splits_exactly else [job.batch // data]
        for size, by_position in product(
            _among(self.given.microbatch_size, sizes), self._by_position(tensor)
        ):
            if job.batch % (data * size) or job.batch // size > most_parts(job.graph):
                continue
            distinct: dict[object, Parallelism] = {}
            schedules = self._schedules(pipeline, job.batch // (data * size))
            for schedule, (zero, shard_size) in product(schedules, self._shardings(devices)):
                way = Parallelism(devices, zero, shard_size, self.offload, by_position, size, schedule)
                distinct.setdefault((schedule, way.sharding), way)
            yield list(distinct.values())

    def _by_position(self, tensor: int) -> list[bool]:
        job, split = self.job, self.job.anatomy.split
        is_usual = tensor > 1 and job.is_training and split is not None and split.is_planned
        options = _among(self.given.sequence_parallel, [False, True] if is_usual else [False])
        return [each for each in options if not each or splits_by_position(job.graph, job.anatomy, tensor)]

    def _schedules(self, ranks: int, microbatches: int) -> list[Schedule]:
        job, given, blocks = self.job, self.given, len(self.job.anatomy.layers.blocks)
        names = ["1f1b" if job.is_training and microbatches >= ranks else "gpipe"]
        looped = ["interleaved"] if job.is_compiled else list(LOOPED)
        names += looped * (job.is_training and ranks > 1)
        wanted = given.virtual_stages or (len(given.stage_blocks) // ranks if given.stage_blocks else None)
        found = []
        for name in _among(given.schedule, names):
            may_loop = name in LOOPED and ranks > 1
            usual = [count for count in _VIRTUAL_STAGES.get(name, ()) if may_loop and count * ranks <= blocks]
            usual = usual or [1] * (name not in LOOPED or given.schedule is not None)
            counts = [count for count in _among(wanted, usual) if count == 1 or may_loop]
            found += [Schedule(name, ranks, count, microbatches, job.is_training) for count in counts]
        return [
            each
            for each in found
            if each.stages == len(given.stage_blocks or range(each.stages)) <= blocks + 2
            and can_be_simulated(job.anatomy, each)
        ]

    def _shardings(self, devices: Ints) -> list[tuple[int, int]]:
        """The pairs of `zero` and `shard_size` to try."""
        given, data = self.given, devices.shape[1]
        zeros = [3] if self.offload else [0, 1, 2, 3] if self.job.is_training else [0]
        if (given.shard_size or 1) > 1:
            zeros = [zero for zero in zeros if zero] or [3]
        hosts = self.job.cluster.host_of[devices[0, :, 0]]
        hybrid = [int((hosts == hosts[0]).sum()) * count for count in _HOSTS_IN_A_SHARD_GROUP]
        is_plain = given.zero is not None and given.data is not None  # as ZeRO is usually meant
        sizes = [data, *(size for size in hybrid if size > 1 and data % size == 0 and not is_plain)]
        return [
            (zero, size)
            for zero in _among(given.zero, zeros)
            for size in _among(given.shard_size, sizes if zero else [1])
        ]
