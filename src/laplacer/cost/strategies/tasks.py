"""The tasks of a step under a strategy, for one device of each pipeline rank."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.strategies.mesh import axis_of, send_seconds
from laplacer.cost.strategies.rank_times import Passes, RankTimes
from laplacer.lowering.strategies.parallelism import Stages
from laplacer.lowering.strategies.schedules import BACKWARD, FORWARD, actions_of
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.timing import TaskGraph, rows_of

SEND, GATHER, SCATTER, ALL_REDUCE = range(3, 7)  # kinds of task, after the passes of `schedules`


class Labels(NamedTuple):
    """What each task is. Its unit is a stage in a pipeline, and otherwise a layer."""

    kind: Ints
    rank: Ints
    unit: Ints
    microbatch: Ints
    nbytes: Floats


class StepTasks(TaskGraph):
    """A task graph that keeps `Labels`. Tasks are added in arrays of shape (micro-batches, units)."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._labels: list[tuple[tuple[int, ...], tuple[ArrayLike, ...]]] = []

    def add_all(
        self,
        kind: int,
        seconds: Floats,
        units: ArrayLike,
        parts: ArrayLike,
        nbytes: ArrayLike = 0,
        lane: int = -1,
    ) -> Ints:
        """Tasks of one `lane` of a rank run one at a time. Passes need none, since their order is fixed."""
        rank, microbatch = np.asarray(units) % self._ranks, np.asarray(parts)[:, None]
        tasks = self.add(seconds + 0 * microbatch, lane * self._ranks + rank if lane >= 0 else -1)
        self._labels.append((tasks.shape, (kind, rank, units, microbatch, nbytes)))
        return tasks

    def labels(self) -> Labels:
        *numbers, nbytes = np.hstack([rows_of(shape, np.float64, *own) for shape, own in self._labels])
        kind, rank, unit, microbatch = (column.astype(np.int32) for column in numbers)
        return Labels(kind, rank, unit, microbatch, nbytes)


def layer_tasks(times: RankTimes, passes: Passes) -> StepTasks:
    """Without a pipeline, a block's collectives run beside the blocks next to it."""
    sharding, count, is_training = times.way.sharding, times.way.schedule.microbatches, times.job.is_training
    (within, across), trained, tasks = times.data_axes, times.costs.state.trained, StepTasks(1)
    forward, backward = passes.seconds[FORWARD, 0], passes.seconds[BACKWARD:, 0].sum(axis=0)
    layers, every = ints(range(len(forward))), ints(range(count))
    gather, scatter, all_reduce = (seconds[0] for seconds in times.traffic)
    if within.links & times.tensor_axis.links:  # tensor parallelism takes its turns on the same links
        gather, scatter = (own + np.minimum(own, passes.summing[FORWARD, 0]) for own in (gather, scatter))
    gathered = every if sharding.regathers else every[:1]
    scattered = every if sharding.scatters_each else every[-1:]
    regather = gather * sharding.regathers * times.job.anatomy.layers.is_block

    line = tasks.add_all(FORWARD, forward, layers, every)
    if is_training:
        made = tasks.add_all(BACKWARD, backward, layers, every)
        line = np.hstack([line, made[:, ::-1]])
    tasks.chain(line.ravel()[:-1], line.ravel()[1:])

    def prefetch(seconds: Floats, parts: Ints, units: Ints, places: Ints) -> None:
        """A gather starts with the layer before its own, but not before its micro-batch."""
        added = tasks.add_all(GATHER, seconds[units], units, parts, times.gathered_bytes[units], lane=0)
        tasks.chain(added, line[parts][:, places])
        waits_for = parts[:, None] * line.shape[1] + np.maximum(places - 2, -1)
        tasks.chain(line.ravel()[waits_for[waits_for >= 0]], added[waits_for >= 0])

    backward_places = ints(2 * len(layers) - 1 - layers)
    if sharding.gathers:
        prefetch(gather, gathered, layers, layers)
    if not is_training:
        return tasks
    if sharding.regathers:
        prefetch(regather, every, layers[1:-1], backward_places[1:-1])
    if sharding.gathers:
        added = tasks.add_all(SCATTER, scatter, layers, scattered, trained, lane=0)
        tasks.chain(made[scattered], added)
        tasks.chain(added[:, 2:], made[scattered][:, :-2])  # there is one buffer for gradients on their way
        tasks.chain(added[:-1, 0], line[scattered[1:], 0])
        made = added
    if across.links:
        lane = int(not within.links & across.links)
        added = tasks.add_all(ALL_REDUCE, all_reduce, layers, every[-1:], trained / sharding.shards, lane)
        tasks.chain(made[-1:], added)
    return tasks


def stage_tasks(times: RankTimes, passes: Passes, stages: Stages) -> StepTasks:
    """In a pipeline, weights are gathered before the step and gradients reduced after a rank's last pass."""
    way, schedule, tasks = times.way, times.way.schedule, StepTasks(times.way.pipeline)
    numbers, every = np.arange(schedule.stages), np.arange(schedule.microbatches)

    def by_stage(by_layer: Floats) -> Floats:
        return floats(np.add.reduceat(by_layer, stages.first_layers))

    def on_own_rank(seconds: Floats) -> Floats:
        return by_stage(seconds[stages.of_layer % way.pipeline, np.arange(len(stages.of_layer))])

    work = np.array(
        [tasks.add_all(k, on_own_rank(own), numbers, every) for k, own in enumerate(passes.seconds)]
    )
    frees_rank = work.copy()
    for kind, (senders, seconds, nbytes) in enumerate(stage_sends(times, stages)[: schedule.passes]):
        sends = tasks.add_all(SEND, seconds, senders, every, nbytes, lane=1 + kind)
        tasks.chain(work[kind][:, senders], sends)
        tasks.chain(sends, work[kind][:, senders + (1 if kind == FORWARD else -1)])
        if schedule.name == "1f1b":  # it waits for each send, together with the next receive
            frees_rank[kind][:, senders] = sends
    for rank in range(way.pipeline):
        kinds, units, parts = actions_of(schedule, rank)
        tasks.chain(frees_rank[kinds, parts, units][:-1], work[kinds, parts, units][1:])

    gather, *reductions = map(on_own_rank, times.traffic)
    if way.sharding.gathers:
        nbytes = by_stage(times.gathered_bytes)
        tasks.chain(tasks.add_all(GATHER, gather, numbers, [0], nbytes, lane=0), work[FORWARD][:1])
    if not schedule.is_training:
        return tasks
    trained, shards, ends = by_stage(times.state.trained), way.sharding.shards, [work[-1][-1:]]
    for kind, seconds, nbytes in zip(
        (SCATTER, ALL_REDUCE), reductions, (trained, trained / shards), strict=True
    ):
        if seconds.any():
            ends.append(tasks.add_all(kind, seconds, numbers, every[-1:], nbytes, lane=0))
    if tied := float(times.costs.tied.trained / shards):
        pairs = way.devices[[0, -1]].reshape(2, -1).T[None]
        seconds = axis_of(times.job.cluster, pairs).seconds("all_reduce", floats([tied]))[0]
        both = tasks.add_all(ALL_REDUCE, seconds.repeat(2), numbers[[0, -1]], every[-1:], tied, lane=0)
        tasks.chain(ends[-1][0, [0, -1], None], both)
    if len(ends) > 1:
        tasks.chain(work[-1][-1, numbers % way.pipeline], ends[1])  # a rank ends with its first stage
    for first, then in pairwise(ends):
        tasks.chain(first, then)
    return tasks


def stage_sends(times: RankTimes, stages: Stages) -> list[tuple[Ints, Floats, Floats]]:
    """The senders, seconds and bytes of activations, and then of their gradients."""
    way, cluster, before = times.way, times.job.cluster, ints(range(len(stages.stage_blocks) - 1))
    nbytes = times.costs.activations.passed_on[stages.first_layers[1:] - 1]
    earlier, later = (way.devices.reshape(way.pipeline, -1)[(before + k) % way.pipeline] for k in (0, 1))
    return [
        (before, send_seconds(cluster, earlier, later, nbytes), nbytes),
        (ints(before + 1), send_seconds(cluster, later, earlier, nbytes), nbytes),
    ]
