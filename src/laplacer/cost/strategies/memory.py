"""The peak memory of each rank of a pipeline."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.layer_costs import LayerCosts, State
from laplacer.lowering.strategies.parallelism import Parallelism, Stages
from laplacer.lowering.strategies.schedules import LOOPED, in_flight
from laplacer.problem.arrays import Floats, floats
from laplacer.sources.options import OPTIMIZER_COPIES, UPDATE_COPIES


class Memory(NamedTuple):
    """The bytes on one device of each pipeline rank, at the peaks of the step and of the update.

    `in_step` and `in_update` have a row for each rank, and a column for each field of `MemoryParts`.
    """

    in_step: Floats
    in_update: Floats
    on_host: Floats  # by pipeline rank, for each of its devices

    @property
    def parts(self) -> Floats:
        """Each rank's row of `in_step` or of `in_update`, whichever needs more."""
        return floats(np.where((self.in_step.sum(1) >= self.in_update.sum(1))[:, None], *self[:2]))

    @property
    def peaks(self) -> Floats:
        return floats(np.maximum(self.in_step.sum(1), self.in_update.sum(1)))


def state_by_rank(costs: LayerCosts, stages: Stages, ranks: int) -> State:
    rank_of = stages.of_layer % ranks
    return State(*(floats(np.bincount(rank_of, own, ranks)) for own in costs.state_in(ranks)))


def memory_of(job: Job, way: Parallelism, stages: Stages) -> Memory:
    """A rank's peak is at one of its *moments*: the backward pass of a layer, or that of the loss.

    Activations shrink from one to the next, while whole gradients that wait to be scattered pile up.
    """
    costs, sharding = job.costs(way.tensor, way.sequence_parallel, way.microbatch_size), way.sharding
    optimizer, nothing = str(job.graph.info.get("optimizer")), np.zeros(way.pipeline)
    weights, trained, cache = state_by_rank(costs, stages, way.pipeline)
    slots = trained * (OPTIMIZER_COPIES.get(optimizer, 2) - 2)
    owned = floats([weights, trained, slots, nothing, nothing]) / sharding.shards
    resident = owned * (not sharding.offload)
    resident[-1] = cache / way.data
    in_update = resident.copy()
    in_update[2] += UPDATE_COPIES.get(optimizer, 0) * resident[1]

    rank_of = np.append(stages.of_layer, stages.of_layer[-1]) % way.pipeline
    at_moments = resident[:, rank_of]
    if sharding.regathers:
        at_moments[0] += _regathered(costs.state) * (job.cast_share or 1)
    elif sharding.gathers:
        at_moments[0] += weights[rank_of] * (job.cast_share or 1)
    else:
        at_moments[0] += np.bincount(rank_of[:-1], costs.cast_bytes, way.pipeline)[rank_of]
    if sharding.gathers and not sharding.scatters_each:  # a shard takes the place of each whole gradient
        at_moments[1] = trained[rank_of]
    if sharding.gathers:
        at_moments[1] += _unscattered(costs, way, job.cast_share or 1)
    at_moments[3] = _activations(costs, way, stages)
    by_rank_and_size = np.lexsort((at_moments.sum(axis=0), rank_of))
    fullest = by_rank_and_size[np.cumsum(np.bincount(rank_of)) - 1]
    return Memory(at_moments[:, fullest].T, in_update.T, owned.sum(axis=0) * sharding.offload)


def _regathered(state: State) -> Floats:
    """The weights that ZeRO 3 has gathered at each moment: the running block, the next, and the ends.

    The forward pass holds a third block, which matters only where it is larger than a block's gradients.
    """
    weights, blocks, frozen = (
        state.weights,
        np.sort(state.weights[1:-1]),
        (state.weights - state.trained)[1:-1],
    )
    at_moments = np.full(len(weights) + 1, blocks[-2:].sum() + frozen.max(initial=0) * (len(blocks) > 2))
    at_moments[0], at_moments[-2:] = 0, blocks[-1:].sum()
    return floats(at_moments + weights[0] + weights[-1])


def _unscattered(costs: LayerCosts, way: Parallelism, working: float) -> Floats:
    """The new gradients that have not yet reached their owners at each moment, at the `working` precision.

    Those of the root module wait until the backward pass ends. A scatter reads a copy at full precision.
    """
    own = costs.state_in(way.pipeline).trained
    if way.pipeline > 1:  # it scatters after its last pass, when no activations are left
        return floats(np.append(own * working, 0))
    head = own[-1] + costs.tied.trained
    root, being_scattered = own[0] + own[-1], np.append(own[1:-1], [0, 0]) * way.sharding.scatters_each
    at_moments = (own + head) * working + being_scattered
    at_moments[0] = root * (working + way.sharding.scatters_each) + being_scattered[0]
    at_moments[-1] = head * working
    return floats(np.append(at_moments, 0))


def kept_by_layer(costs: LayerCosts, stages: Stages) -> Floats:
    kept = costs.activations.kept
    return floats(np.where(stages.is_recomputed, kept[stages.kind], kept["none"]))


def stage_activations(costs: LayerCosts, stages: Stages, is_training: bool) -> tuple[Floats, Floats]:
    """The bytes that each stage keeps of a micro-batch that waits, and its peak for the one that runs."""
    kept, below = _kept_and_below(costs, stages, is_training)
    return kept, np.maximum.reduceat(below + costs.activations.peak, stages.first_layers)


def _kept_and_below(costs: LayerCosts, stages: Stages, is_training: bool) -> tuple[Floats, Floats]:
    """The bytes that each stage keeps of one micro-batch, and those that it holds as each layer begins."""
    kept, first, activations = kept_by_layer(costs, stages), stages.first_layers, costs.activations
    before = np.cumsum(kept) - kept
    # A stage holds on to its output, from which its backward pass starts.
    beside = np.append(activations.passed_on[first[1:] - 1], 0) + activations.shared * (first > 0)
    below = before + (beside - before[first])[stages.of_layer]
    return np.add.reduceat(kept, first) + beside * is_training, below


def _activations(costs: LayerCosts, way: Parallelism, stages: Stages) -> Floats:
    """The activations held at each moment. The last layer peaks at the loss, before it has gradients."""
    kept, below = _kept_and_below(costs, stages, way.schedule.is_training)
    running, waiting = in_flight(way.schedule)
    of_others, rank_of = np.zeros(len(kept)), np.arange(len(kept)) % way.pipeline
    np.maximum.at(of_others, running, np.einsum("rsv,vr->rs", waiting, kept.reshape(-1, way.pipeline)))
    of_others += _sent_tensors(costs, way, stages)[rank_of]
    peak = costs.activations.peak_of_sharded if way.sharding.gathers else costs.activations.peak
    own = np.append(below + peak, 0)
    own[-2:] = below[-1], own[-2]
    if way.schedule.passes == 3 and way.pipeline > 1:
        # A backward pass frees only the loss. The weights' pass needs the rest, and lags by `rank` turns.
        gradients = np.add.reduceat(costs.activations.linear_results, stages.first_layers)
        lag = np.minimum(rank_of, way.schedule.microbatches - 1)
        of_others += lag * gradients.reshape(-1, way.pipeline).max(axis=0)[rank_of]
        of_loss = max(costs.activations.kept["none"][-1] - costs.activations.linear_results[-1], 0)
        of_others[rank_of == rank_of[-1]] -= lag[-1] * of_loss
        working = (peak - costs.activations.kept["none"]) * (np.arange(len(peak)) < len(peak) - 1)
        is_split = stages.of_layer > 0  # the first stage hands no gradient on, so it does all in one pass
        own[:-1][is_split] = ((kept + gradients)[stages.of_layer] + working)[is_split]
    return floats(own + of_others[np.append(stages.of_layer, stages.of_layer[-1])])


def _sent_tensors(costs: LayerCosts, way: Parallelism, stages: Stages) -> Floats:
    """PyTorch's looped schedules wait for their sends only when the step ends, and hold them until then."""
    if way.schedule.name not in LOOPED:
        return np.zeros(way.pipeline)
    between = costs.activations.passed_on[stages.first_layers[1:] - 1]
    sent = np.append(between, 0) + np.append(0, between)
    return floats(sent.reshape(-1, way.pipeline).sum(axis=0) * way.schedule.microbatches)
