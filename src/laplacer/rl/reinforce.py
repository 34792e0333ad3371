"""The policy gradient of one batch of sampled plans."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from laplacer.problem.arrays import Floats
from laplacer.rl.decoder import Guide, Samples, Singles, delays_after
from laplacer.rl.instance import Instance
from laplacer.rl.sequencer import Sequences

_HORIZON = 40  # a choice is penalised for the delays of this many next ops, at two ops a group
_FORESIGHT = 0.6  # the share of an op's remaining path that counts towards the projected end
_ORDER_RESOLUTION = 0.003  # as `Emphasis.resolution`
_ORDER_SCALE = 0.05  # so that the encoder hears about as much of the order as of the devices


class Emphasis(NamedTuple):
    entropy: float  # of a bonus that keeps the policy from settling on its first good plan
    whole_plan: float  # the weight of the plan's cost beside the delays
    resolution: float  # a spread of costs well under this share of their mean teaches little


def as_guide(instance: Instance, weights: Tensor, bias: Tensor | None = None) -> Guide:
    bias = weights.new_zeros(len(weights), instance.evaluator.cluster.num_devices) if bias is None else bias
    return Guide(as_singles(weights), as_singles(bias))


def as_singles(weights: Tensor) -> Singles:
    return np.array(weights.detach().cpu().numpy(), np.float32, order="C")


def cost_gradients(
    instance: Instance, samples: Samples, costs: Floats, emphasis: Emphasis
) -> tuple[Singles, Singles]:
    """REINFORCE, with the batch's mean as the baseline: the gradients for the weights and the bias."""
    return gradients_of(samples, penalties(instance, samples, costs, emphasis))


def penalties(instance: Instance, samples: Samples, costs: Floats, emphasis: Emphasis) -> Singles:
    """`(samples, groups)`. The loss is the sum of each choice's log-probability times its penalty.

    Each choice of device is penalised for the delays that follow it, and for a part of the whole plan's cost.
    """
    evaluator = instance.evaluator
    graph = instance.evaluator.graph
    blame = np.zeros(samples.assignments.shape)
    if evaluator.capabilities.time_rule != "max_load":  # loads do not depend on when an op starts
        horizon = _HORIZON * max(graph.microbatches, graph.num_ops / graph.num_groups / 2)
        ranks = _FORESIGHT * instance.ranks
        delays_after(evaluator.tables, instance.ranking, ranks, samples.starts, 1 - 1 / horizon, blame)
    excess = _standardised(blame, instance.hints.unit * graph.microbatches)
    excess += emphasis.whole_plan * _standardised(costs, emphasis.resolution * costs.mean())[:, None]
    log_chance = log_chances(samples)
    shares: Singles = (excess + emphasis.entropy * (log_chance - log_chance.mean(axis=0))).astype(np.float32)
    shares /= blame.size
    return shares


def log_chances(samples: Samples) -> Singles:
    """The log-probability of each device that was chosen, `(samples, groups)`."""
    surprise = np.take_along_axis(samples.bias_scores, samples.assignments[..., None], axis=2)[..., 0]
    logarithms: Singles = np.log(np.maximum(1 - surprise, 1e-6))
    return logarithms


def gradients_of(samples: Samples, shares: Singles) -> tuple[Singles, Singles]:
    by_weight, by_bias = (
        np.einsum("sg,sgk->gk", shares, s) for s in (samples.weight_scores, samples.bias_scores)
    )
    return by_weight, by_bias


def order_gradient(sequences: Sequences, costs: Floats) -> Singles:
    """REINFORCE over orders of one assignment. They differ in few choices, so the whole cost is the blame."""
    count, ops, _ = sequences.scores.shape
    excess = _standardised(costs, _ORDER_RESOLUTION * costs.mean()) * _ORDER_SCALE / (count * ops**0.5)
    gradient: Singles = np.einsum("s,sok->ok", excess.astype(np.float32), sequences.scores)
    return gradient


def _standardised(costs: Floats, floor: float) -> Floats:
    """`floor` keeps differences too small to matter from being blown up into a lesson."""
    centred: Floats = costs - costs.mean(axis=0)
    return centred / (centred.std() + floor + 1e-300)
