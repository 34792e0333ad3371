"""The peak memory of each rank of a pipeline."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.layer_costs import LayerCosts, State
from laplacer.lowering.strategies.parallelism import Parallelism, Stages
from laplacer.lowering.strategies.schedules import LOOPED, in_flight
from laplacer.problem.arrays import Floats, floats
from laplacer.sources.options import OPTIMIZER_COPIES, UPDATE_COPIES

# Under ZeRO 3: the block that runs, the next one, and the buffer into which that is gathered.
_GATHERED_BLOCKS = 3
_UNSCATTERED_BLOCKS = 2  # the block that runs, and the one whose gradients are on their way


class Memory(NamedTuple):
    """Bytes. The first two are (pipeline ranks, fields of `MemoryParts`)."""

    in_step: Floats
    in_update: Floats
    on_host: Floats  # by pipeline rank, for each of its devices

    @property
    def parts(self) -> Floats:
        """At each rank's peak."""
        return floats(np.where((self.in_step.sum(1) >= self.in_update.sum(1))[:, None], *self[:2]))

    @property
    def peaks(self) -> Floats:
        return floats(np.maximum(self.in_step.sum(1), self.in_update.sum(1)))


def state_by_rank(costs: LayerCosts, stages: Stages, ranks: int) -> State:
    """The last rank of a pipeline has a copy of the tied weights."""
    is_last, rank_of = np.arange(ranks) == (ranks - 1 or -1), stages.of_layer % ranks
    columns = zip(costs.state, costs.tied, strict=True)
    return State(*(np.bincount(rank_of, own, ranks) + tied * is_last for own, tied in columns))


def memory_of(job: Job, way: Parallelism, stages: Stages) -> Memory:
    costs, sharding = job.costs(way.tensor, way.sequence_parallel, way.microbatch_size), way.sharding
    optimizer, nothing = str(job.graph.info.get("optimizer")), np.zeros(way.pipeline)
    weights, trained, cache = state_by_rank(costs, stages, way.pipeline)
    slots = trained * (OPTIMIZER_COPIES.get(optimizer, 2) - 2)
    owned = floats([weights, trained, slots, nothing, nothing]) / sharding.shards
    resident = owned * (not sharding.offload)
    resident[-1] = cache / way.data

    working = job.cast_share or float(sharding.gathers)  # the size of the copies that ops read
    if sharding.regathers:
        weights = _few_blocks(costs.state.weights, _GATHERED_BLOCKS) + nothing
    if sharding.scatters_each:
        trained = _few_blocks(costs.state.trained, _UNSCATTERED_BLOCKS) + nothing
    activations = _peak_activations(costs, way, stages)
    in_step = resident + floats(
        [weights * working, trained * sharding.gathers, nothing, activations, nothing]
    )
    in_update = resident.copy()
    in_update[2] += UPDATE_COPIES.get(optimizer, 0) * resident[1]
    return Memory(in_step.T, in_update.T, owned.sum(axis=0) * sharding.offload)


def _few_blocks(by_layer: Floats, count: int) -> float:
    """The ends of the model belong to the root module, which stays whole through a micro-batch."""
    return float(by_layer[0] + by_layer[-1] + np.sort(by_layer[1:-1])[-count:].sum())


def kept_by_layer(costs: LayerCosts, stages: Stages) -> Floats:
    kept = costs.activations.kept
    return floats(np.where(stages.is_recomputed, kept[stages.kind], kept["none"]))


def stage_activations(costs: LayerCosts, stages: Stages, is_training: bool) -> tuple[Floats, Floats]:
    """By stage, what it keeps of a micro-batch that waits, and its peak for the one that runs."""
    kept, first, activations = kept_by_layer(costs, stages), stages.first_layers, costs.activations
    before = np.cumsum(kept) - kept
    peaks = np.maximum.reduceat(before + activations.peak, first) - before[first]
    # A stage holds on to its output, from which its backward pass starts.
    beside = np.append(activations.passed_on[first[1:] - 1], 0) + activations.shared * (first > 0)
    return np.add.reduceat(kept, first) + beside * is_training, peaks + beside


def _peak_activations(costs: LayerCosts, way: Parallelism, stages: Stages) -> Floats:
    kept, peaks = stage_activations(costs, stages, way.schedule.is_training)
    running, waiting = in_flight(way.schedule)
    held = np.einsum("rsv,vr->rs", waiting, kept.reshape(-1, way.pipeline))
    return floats((held + peaks[running]).max(axis=1) + _sent_tensors(costs, way, stages))


def _sent_tensors(costs: LayerCosts, way: Parallelism, stages: Stages) -> Floats:
    """PyTorch's looped schedules wait for their sends only when the step ends, and hold them until then."""
    if way.schedule.name not in LOOPED:
        return np.zeros(way.pipeline)
    between = costs.activations.passed_on[stages.first_layers[1:] - 1]
    sent = np.append(between, 0) + np.append(0, between)
    return floats(sent.reshape(-1, way.pipeline).sum(axis=0) * way.schedule.microbatches)
