"""Using a policy on the one problem that it is to solve: one pass, or sampling and learning."""

import copy
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch

from laplacer.cost.evaluator import Evaluator
from laplacer.rl.decoder import Samples
from laplacer.rl.example_problem import PREPARING_SECONDS, most_nodes
from laplacer.rl.features import FEATURES
from laplacer.rl.instance import Instance
from laplacer.rl.policy import Policy
from laplacer.rl.reinforce import Emphasis, as_guide, as_singles, cost_gradients, order_gradient
from laplacer.search import Candidate, Search, clock
from laplacer.search.scheduling.heft import MEMORY_SHARES
from laplacer.search.scheduling.ranks import reads_on_all_devices
from laplacer.search.tracker import score_batch

_BATCH = 16
_TABLE_LEARNING_RATE, _ORDER_LEARNING_RATE = 0.1, 0.4
_ENTROPY = 0.1  # at first; it falls to 0 just before the budget ends
_SURPRISES = 4  # choices per plan that are not the likeliest, at first
_ELITE = 0.4
_PATIENCE = 20  # batches, and one more for every eight groups
_OPS_PER_BATCH = 3_000_000  # counted once per device; larger problems get smaller batches


def pass_seconds(evaluator: Evaluator, policy: Policy | None = None) -> float:
    """Roughly how long it takes to prepare a problem for the policy, and to decode one plan."""
    encoding = policy.seconds_per_node * most_nodes(evaluator) if policy else 0
    return PREPARING_SECONDS * evaluator.graph.num_ops + encoding + _decoding_seconds(evaluator)


def _decoding_seconds(evaluator: Evaluator) -> float:
    return 6e-8 * reads_on_all_devices(evaluator)


@torch.no_grad()
def greedy_pass(search: Search, instance: Instance, policy: Policy, reorder: bool = True) -> Candidate:
    """The likeliest device for every group, in the decoder's order and then in the likeliest one.

    As in HEFT, memory is held back until the plan fits.
    """
    weights, best = policy(instance), None
    guide, priorities = as_guide(instance, weights.devices), as_singles(weights.order)
    for share in MEMORY_SHARES:
        ranking = instance.ranking._replace(capacity=share * instance.ranking.capacity)
        samples, orders = replace(instance, ranking=ranking).decode(guide, 1, None)
        best, _ = score_batch(search, samples.assignments, orders, best)
        if reorder and instance.evaluator.uses_order and not (search.exhausted or search.solved):
            orders = instance.sequence(priorities, samples.assignments, orders, None).orders
            best, _ = score_batch(search, samples.assignments, orders, best)
        if (
            best.overflow == 0
            or search.exhausted
            or not search.has_time_for(_decoding_seconds(search.evaluator))
        ):
            break
    assert best is not None
    return best


def sample_and_learn(
    search: Search,
    instance: Instance,
    policy: Policy,
    learning_rate: float,
    episodes: float,
    guided: bool,
    best: Candidate | None,
) -> tuple[Candidate | None, int]:
    """Sample batches until the budget or the episodes run out. Returns the best plan and the episodes.

    A learning rate of 0 only samples. Unless `guided`, the live features are ignored. A policy that
    always makes the same choices can learn nothing, so its logits are softened until each plan holds
    a few surprises, and one that has stopped improving starts afresh. Every other time it also
    forgets its pretraining, which may be what holds it in a poor plan.
    """
    groups, batch = instance.evaluator.graph.num_groups, _batch_size(instance)
    seconds = 2 * batch * _decoding_seconds(instance.evaluator)  # learning takes about as long as sampling
    if not search.has_time_for(seconds):
        return best, 0
    learner, played, began, weights = _Learner(policy, instance, learning_rate), 0, search.progress, None
    restarts = 0
    while not (search.exhausted or search.solved) and played < episodes and search.has_time_for(seconds):
        if learning_rate or weights is None:
            weights = (learner.policy(instance).devices + learner.offsets) * guided
        count = search.affordable(int(min(batch, episodes - played)))
        guide = as_guide(instance, learner.sharpness * weights, learner.sharpness * learner.bias)
        samples, orders = instance.decode(guide, count, search.rng, scores=True)
        best, costs = score_batch(search, samples.assignments, orders, best)
        played += count
        early = max(0, 1 - 1.1 * max(played / episodes, (search.progress - began) / (1 - began)))
        surprises = np.abs(samples.bias_scores).sum() / (2 * count)
        learner.sharpness = _adjusted(learner.sharpness, surprises < min(1 + _SURPRISES * early, groups / 4))
        if learning_rate:
            learner.update(weights, samples, costs, _ENTROPY * early)
            if learner.batches_without_gain > _PATIENCE + groups // 8:
                restarts += 1
                learner = _Learner(policy, instance, learning_rate)
                if restarts % 2:
                    learner.policy.device_head.forget()
    return best, played


def sample_orders(
    search: Search, instance: Instance, policy: Policy, learn: bool, episodes: float, start: Candidate
) -> tuple[Candidate, int]:
    """Keep the devices of `start` and sample orders, the likeliest first. Returns as `sample_and_learn`.

    What is learned is one offset to the weights of all ops; a table for each op was found to add nothing.
    """
    with torch.no_grad():
        weights = policy(instance).order
    offset = torch.zeros(weights.shape[1], requires_grad=True)
    optimizer = _adam([offset], _ORDER_LEARNING_RATE)
    best, played, sharpness = start, 0, 1.0
    while not (search.exhausted or search.solved) and played < episodes:
        count = search.affordable(int(min(_batch_size(instance), episodes - played))) if played else 1
        assignments, planned = (np.tile(row, (count, 1)) for row in (start.assignment, start.order))
        priorities = as_singles(sharpness * (weights + offset))
        sampled = instance.sequence(priorities, assignments, planned, search.rng if played else None)
        best, costs = score_batch(search, assignments, sampled.orders, best)
        if played:
            surprises = np.abs(sampled.scores[..., 0]).sum() / (2 * count)  # that feature is always 1
            sharpness = _adjusted(sharpness, surprises < _SURPRISES)
        if played and learn:
            offset.grad = torch.from_numpy(order_gradient(sampled, costs).sum(axis=0))
            optimizer.step()
        played += count
    return best, played


def _adam(parameters: list[Any], learning_rate: float) -> torch.optim.Adam:
    with clock.stopped():
        import_module("torch._dynamo")  # the first optimizer would, and it takes seconds
    return torch.optim.Adam(parameters, learning_rate, fused=True)


def _batch_size(instance: Instance) -> int:
    work = instance.evaluator.graph.num_ops * instance.evaluator.cluster.num_devices
    return int(np.clip(_OPS_PER_BATCH // work, 2, _BATCH))


def _adjusted(sharpness: float, is_dull: bool) -> float:
    return float(np.clip(sharpness * (0.75 if is_dull else 1.1), 0.01, 1))


class _Learner:
    """A copy of the policy, with tables for this problem: a bias per device and offsets to the weights."""

    def __init__(self, policy: Policy, instance: Instance, learning_rate: float) -> None:
        groups, devices = instance.evaluator.graph.num_groups, instance.evaluator.cluster.num_devices
        self.policy, self.instance = copy.deepcopy(policy), instance
        self.policy.train(learning_rate > 0 and len(instance.tensors.x) > 1)  # BatchNorm needs two nodes
        self.bias = torch.zeros(groups, devices, requires_grad=True)
        self.offsets = torch.zeros(groups, len(FEATURES), requires_grad=True)
        tables: dict[str, Any] = {"params": [self.bias, self.offsets], "lr": _TABLE_LEARNING_RATE}
        self.optimizer = _adam([{"params": self.policy.parameters()}, tables], learning_rate)
        self.sharpness, self.least_cost, self.batches_without_gain = 1.0, np.inf, 0

    def update(self, weights: torch.Tensor, samples: Samples, costs: np.ndarray, entropy: float) -> None:
        """Only the best plan counts in the end, so how bad the worse samples are is ignored."""
        whole_plan = np.clip(20 / len(weights) ** 0.5, 0.6, 2)  # among fewer choices it says more of each
        hopeful = np.minimum(costs, np.quantile(costs, _ELITE))
        by_weight, by_bias = cost_gradients(
            self.instance, samples, hopeful, Emphasis(entropy, whole_plan, 1e-3)
        )
        self.optimizer.zero_grad()
        weights.backward(torch.from_numpy(by_weight))
        self.bias.grad = torch.from_numpy(by_bias)
        self.optimizer.step()
        self.batches_without_gain += 1
        if costs.min() < 0.999 * self.least_cost:
            self.least_cost, self.batches_without_gain = costs.min(), 0
