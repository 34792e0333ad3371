"""The policy gradient of one batch of sampled plans."""

import os

import numpy as np
from torch import Tensor

from laplacer.cost.max_load import MaxLoad
from laplacer.problem.arrays import Floats
from laplacer.rl.decoder import Guide, Samples, Singles, delays_after
from laplacer.rl.instance import Instance

R = dict(
    fl=1.0, pent=0.03, a=0.6, horizon=40, glob=0.6, lr=0.004, blr=0.1, wlr=0.1, batch=16, ent=0.1, flr=0.002
)
R.update(eval(os.environ.get("R", "{}")))


def as_guide(instance: Instance, weights: Tensor, bias: Tensor | None = None) -> Guide:
    bias = weights.new_zeros(instance.model.tables.allowed.shape) if bias is None else bias
    return Guide(*(np.array(part.detach().cpu().numpy(), np.float32, order="C") for part in (weights, bias)))


def cost_gradients(
    instance: Instance, samples: Samples, costs: Floats, entropy: float
) -> tuple[Singles, Singles]:
    """REINFORCE, with the batch's mean as the baseline: the gradients for the weights and the bias.

    A choice answers for the delays that follow it, and for a part of the whole plan's cost.
    `entropy` weighs a bonus that keeps the policy from settling on its first good plan.
    """
    model, blame = instance.model, np.zeros(samples.assignments.shape)
    if not isinstance(model, MaxLoad):
        horizon = (
            R["horizon"]
            * model.graph.microbatches
            * max(1, model.graph.whole.num_ops / model.graph.num_groups / 2)
        )
        delays_after(
            model.tables, instance.walk, R["a"] * instance.ranks, samples.starts, 1 - 1 / horizon, blame
        )
    excess = (
        _standardised(blame, R["fl"] * instance.hints.unit * model.graph.microbatches)
        + R["glob"] * _standardised(costs, R["fl"] * 0.01 * costs.mean())[:, None]
    )
    surprise = np.take_along_axis(samples.bias_scores, samples.assignments[..., None], axis=2)[..., 0]
    log_chance = np.log(np.maximum(1 - surprise, 1e-6))
    excess = (excess + entropy * (log_chance - log_chance.mean(axis=0))).astype(np.float32) / blame.size
    return np.einsum("sg,sgf->gf", excess, samples.weight_scores), np.einsum(
        "sg,sgd->gd", excess, samples.bias_scores
    )


def _standardised(costs: Floats, floor: float) -> Floats:
    centred: Floats = costs - costs.mean(axis=0)
    return centred / (centred.std() + floor + 1e-300)
