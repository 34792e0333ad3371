"""Pretraining the decoder's policy by REINFORCE, and judging it against HEFT."""

import numpy as np
import torch
from scipy.special import entr

from laplacer.cost import Simulator
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.model import evaluator_of
from laplacer.rl.curves import Figures
from laplacer.rl.decoder import Samples
from laplacer.rl.instance import Instance
from laplacer.rl.policy import Policy, in_training
from laplacer.rl.reinforce import (
    Emphasis,
    as_guide,
    as_singles,
    gradients_of,
    log_chances,
    order_gradient,
    penalties,
)
from laplacer.rl.trainer import greedy_pass
from laplacer.search import Search, penalized
from laplacer.search.multilevel.coarse_model import CoarseModel
from laplacer.search.multilevel.contraction import by_traffic, contract, group_graph
from laplacer.search.pipeline import score_other_schedules
from laplacer.search.scheduling.heft import score_heft

_EMPHASIS = Emphasis(entropy=0.04, whole_plan=0.6, resolution=0.01)
_ORDERS = 8  # sampled for one of each problem's assignments
_CLUSTERS = (48, 320)


def as_decoded(model: Simulator, rng: np.random.Generator) -> Evaluator:
    """The placers decode contracted graphs too, and those are quicker to train on than large ones."""
    evaluator, count = evaluator_of(model), int(np.exp(rng.uniform(*np.log(_CLUSTERS))))
    if evaluator.graph.num_groups <= _CLUSTERS[1]:
        return evaluator
    groups = group_graph(evaluator)
    return evaluator_of(CoarseModel(evaluator, contract(groups, by_traffic(groups), count)))


def add_gradient(policy: Policy, instance: Instance, count: int, rng: np.random.Generator) -> Figures:
    """Devices are judged in their likeliest order, and orders against others for the same devices."""
    with in_training(policy):
        weights, evaluator = policy(instance), instance.evaluator
    priorities = as_singles(weights.order)
    samples, orders = instance.decode(as_guide(instance, weights.devices), count, rng, scores=True)
    likeliest = instance.sequence(priorities, samples.assignments, orders, None)
    costs = penalized(*evaluator.score(samples.assignments, likeliest.orders))
    first = np.zeros(_ORDERS, int)
    varied = instance.sequence(priorities, samples.assignments[first], orders[first], rng)
    shares = penalties(instance, samples, costs, _EMPHASIS)
    gradients = (
        gradients_of(samples, shares)[0],
        order_gradient(varied, penalized(*evaluator.score(samples.assignments[first], varied.orders))),
    )
    torch.autograd.backward(weights, [torch.from_numpy(part).to(weights.order.device) for part in gradients])
    return {
        "reward": float(np.log(evaluator.single_device_time() / costs).mean()),
        "loss": float((shares * log_chances(samples)).sum()),
        "entropy": _entropy(samples),
    }


def _entropy(samples: Samples) -> float:
    """The mean entropy of a choice of device, in nats. A bias's score is 1 if chosen, less its chance."""
    is_chosen = samples.assignments[..., None] == np.arange(samples.bias_scores.shape[2])
    return float(entr(np.clip(is_chosen - samples.bias_scores, 0, 1)).sum(axis=2).mean())


@torch.no_grad()
def against_heft(policy: Policy, instances: list[Instance]) -> float:
    """The geometric mean of one greedy pass's cost over HEFT's, overflow penalised in both.

    HEFT's is the better of its plans with and without regard to link contention.
    """
    ratios = []
    for instance in instances:
        ours, rival = Search(instance.evaluator.model), Search(instance.evaluator.model)
        found = greedy_pass(ours, instance, policy)
        score_other_schedules(ours, found.assignment, found.order)
        score_heft(rival)
        score_heft(rival, contention=True)
        overflow, step_times = np.transpose([ours.incumbent.rank, rival.incumbent.rank])
        ratios.append(np.divide(*penalized(step_times, overflow)))
    return float(np.exp(np.log(ratios).mean()))
