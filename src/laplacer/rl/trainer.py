"""Using a policy on the one problem that it is to solve: one pass, or sampling and learning."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from laplacer.cost.tables import Index
from laplacer.rl.instance import Instance
from laplacer.rl.policy import Policy
from laplacer.rl.reinforce import as_guide, cost_gradients
from laplacer.search import Candidate, Search, penalized
from laplacer.search.heft import MEMORY_SHARES

_BATCH = 16
_TABLE_LEARNING_RATE = 0.1
_ENTROPY = 0.1  # at first; it falls to 0 just before the budget ends
_SURPRISES = 4  # choices per plan that are not the likeliest, at first
_OPS_PER_BATCH = 3_000_000  # counted once per device; larger problems get smaller batches


def _best_of(
    search: Search, assignments: Index, orders: Index, best: Candidate | None
) -> tuple[Candidate, np.ndarray]:
    times, overflow = search.score(assignments, orders)
    top = np.lexsort((times, overflow))[0]
    found = Candidate(float(overflow[top]), float(times[top]), assignments[top], orders[top])
    return found if best is None or found.rank < best.rank else best, penalized(times, overflow)


@torch.no_grad()
def greedy_pass(search: Search, instance: Instance, policy: Policy) -> Candidate:
    """The likeliest device for every group. As in HEFT, memory is held back until the plan fits."""
    guide, best = as_guide(instance, policy(instance)), None
    for share in MEMORY_SHARES:
        walk = instance.walk._replace(capacity=share * instance.walk.capacity)
        samples, orders = replace(instance, walk=walk).decode(guide, 1, None)
        best, _ = _best_of(search, samples.assignments, orders, best)
        if best.overflow == 0 or search.exhausted:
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

    Beside the network, this problem gets a bias per group and device, and an offset to each group's
    weights. A learning rate of 0 only samples. Unless `guided`, the live features are ignored.
    A policy that always makes the same choices can learn nothing, so its logits are softened until
    each plan holds a few surprises.
    """
    groups, devices = instance.model.tables.allowed.shape
    bias, offsets = (torch.zeros(groups, width, requires_grad=True) for width in (devices, len(policy.prior)))
    own_tables: dict[str, Any] = {"params": [bias, offsets], "lr": _TABLE_LEARNING_RATE}
    optimizer = torch.optim.Adam([{"params": policy.parameters()}, own_tables], learning_rate, fused=True)
    batch = int(np.clip(_OPS_PER_BATCH // (instance.model.graph.num_ops * devices), 2, _BATCH))
    played, began, sharpness, weights = 0, search.progress, 1.0, None
    while not (search.exhausted or search.solved) and played < episodes:
        if learning_rate or weights is None:
            weights = (policy(instance) + offsets) * guided
        count = search.affordable(int(min(batch, episodes - played)))
        guide = as_guide(instance, sharpness * weights, sharpness * bias)
        samples, orders = instance.decode(guide, count, search.rng, scores=True)
        best, costs = _best_of(search, samples.assignments, orders, best)
        played += count
        early = max(0, 1 - 1.1 * max(played / episodes, (search.progress - began) / (1 - began)))
        if learning_rate:
            gradients = cost_gradients(instance, samples, costs, _ENTROPY * early)
            optimizer.zero_grad()
            weights.backward(torch.from_numpy(gradients[0]))
            bias.grad = torch.from_numpy(gradients[1])
            optimizer.step()
        surprises = np.abs(samples.bias_scores).sum() / (2 * count)
        is_dull = surprises < min(1 + _SURPRISES * early, groups / 4)
        sharpness = float(np.clip(sharpness * (0.9 if is_dull else 1.05), 0.01, 1))
    return best, played
