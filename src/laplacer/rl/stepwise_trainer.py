"""Placeto's loop: play batches of episodes, learn from each, and judge whether learning has converged."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from laplacer.cost.threads import num_threads
from laplacer.rl.episodes import NodeGraph
from laplacer.rl.policy import isolated_torch
from laplacer.rl.stepwise_encoders import StateEncoder
from laplacer.rl.stepwise_learner import Learner
from laplacer.rl.stepwise_settings import StepwiseSettings
from laplacer.search import Search

_VALUES_PER_THREAD = 100_000
_SETTLED = 0.995  # a policy whose choices are this certain on average has stopped exploring
_FEWEST_EPISODES = 1000  # before that, the bonus for exploring can hold a curve flat
_FLAT, _CERTAIN = 0.02, 0.9


def train(
    search: Search, nodes: NodeGraph, encoder: Callable[[], StateEncoder], settings: StepwiseSettings
) -> None:
    """A policy that has converged and stopped exploring gives way to a new one."""
    details, limit = search.details, settings.episodes or np.inf
    details |= {"episodes": 0, "restarts": 0, "batch_costs": []} | (
        {"converged": False} if settings.learn else {}
    )
    with isolated_torch(int(search.rng.integers(2**63))):
        values = nodes.num_nodes * settings.batch * settings.channels
        torch.set_num_threads(min(num_threads(), 1 + values // _VALUES_PER_THREAD))
        learner, costs = Learner(search, nodes, encoder(), settings), list[float]()
        while rollout := learner.play(int(min(settings.batch, limit - details["episodes"]))):
            costs.append(rollout.final_cost)
            details["episodes"] += len(rollout.starts)
            details["batch_costs"].append(float(f"{rollout.final_cost:.5g}"))
            details["best_batch_cost"] = min(details.get("best_batch_cost", np.inf), rollout.final_cost)
            is_flat = learner.episodes >= _FEWEST_EPISODES and has_converged(costs, rollout.certainty)
            if settings.learn:
                details["converged"] = is_flat or details["restarts"] > 0 or search.solved
            if details["episodes"] == limit or search.exhausted or search.solved:
                break
            if settings.learn and is_flat and rollout.certainty > _SETTLED:
                details["restarts"] += 1
                learner, costs = Learner(search, nodes, encoder(), settings), []
            elif settings.learn:
                learner.learn(rollout)


def has_converged(costs: Sequence[float], certainty: float) -> bool:
    """Whether the policy has made up its mind, and the last quarter of its batches cost as the third did."""
    if len(costs) < 4 or certainty < _CERTAIN:
        return False
    *_, earlier, last = map(np.median, np.array_split(costs, 4))
    return bool(abs(last - earlier) <= _FLAT * earlier)
