"""REINFORCE in Placeto's loop, with a moving-average baseline and an entropy bonus."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from laplacer.cost.tables import Index
from laplacer.cost.threads import num_threads
from laplacer.problem.arrays import Floats
from laplacer.rl.episodes import Episodes, NodeGraph
from laplacer.rl.stepwise_policy import EncoderFactory, StepwisePolicy
from laplacer.rl.stepwise_settings import StepwiseSettings
from laplacer.search import Search

_STATES_PER_UPDATE, _FEWEST_UPDATES = 200, 4
_VALUES_PER_THREAD = 100_000
_BASELINE_MEMORY = 0.2  # short, because the returns change quickly over a run's few batches
_CALIBRATION_STATES = 64
_SETTLED = 0.995  # a policy whose choices are this certain on average has stopped exploring


class Rollout(NamedTuple):
    starts: Index  # (episodes, nodes)
    actions: Index  # (episodes, nodes): step i places node i
    rewards: Floats  # (episodes, nodes)
    final_cost: float  # the mean over episodes
    certainty: float  # the mean probability of the likeliest device


def train(search: Search, nodes: NodeGraph, encoder: EncoderFactory, settings: StepwiseSettings) -> None:
    """Play batches of episodes and learn from each. A policy that has settled gives way to a new one."""
    search.details |= {"episodes": 0, "restarts": 0}
    played, limit, lowest = 0, settings.episodes, np.inf
    with _torch_threads(nodes.num_nodes * settings.batch * settings.channels):
        learner = Learner(search, nodes, encoder, settings)
        while rollout := learner.play(min(settings.batch, limit - played) if limit else settings.batch):
            search.details["episodes"] = played = played + len(rollout.starts)
            search.details["best_batch_cost"] = lowest = min(lowest, rollout.final_cost)
            if played == limit or search.exhausted or search.solved:
                break
            if settings.learn and rollout.certainty > _SETTLED:
                search.details["restarts"] += 1
                learner = Learner(search, nodes, encoder, settings)
            elif settings.learn:
                with _torch_threads(nodes.num_nodes * _STATES_PER_UPDATE * settings.channels):
                    learner.learn(rollout)


@contextmanager
def _torch_threads(values: int) -> Iterator[None]:
    """The budget's threads, as far as tensors of this many values repay them."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(num_threads(), 1 + values // _VALUES_PER_THREAD))
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Learner:
    """A policy, its optimizer and its baseline. All randomness comes from `search.rng`."""

    def __init__(
        self, search: Search, nodes: NodeGraph, encoder: EncoderFactory, settings: StepwiseSettings
    ) -> None:
        self.search, self.nodes, self.settings = search, nodes, settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(search.rng.integers(2**63)))
            self.policy = StepwisePolicy(nodes, encoder, settings.channels, settings.hidden)
        current = search.rng.integers(nodes.num_nodes, size=_CALIBRATION_STATES)
        x = nodes.features(nodes.random_placements(len(current), search.rng), current)
        self.policy.calibrate(torch.from_numpy(x), torch.from_numpy(current))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), settings.learning_rate, fused=True)
        self.baseline: Floats | None = None  # the return from each step on

    @torch.no_grad()
    def play(self, count: int) -> Rollout | None:
        """`count` episodes in lockstep from random placements, or None if the budget ends first."""
        search, nodes = self.search, self.nodes
        starts = nodes.random_placements(count, search.rng)
        episodes, rewards = Episodes(nodes, search.score, starts), np.empty(starts.shape)
        noise = search.rng.gumbel(size=(nodes.num_nodes, count, nodes.num_devices))
        logits = torch.empty(noise.shape)
        for node in range(nodes.num_nodes):
            if search.exhausted:
                return None
            x = torch.from_numpy(nodes.features(episodes.placements, node))
            logits[node] = self.policy(x, torch.full((count,), node))
            rewards[:, node] = episodes.step((logits[node].numpy() + noise[node]).argmax(axis=1))
        if not np.isfinite(rewards).all():  # the evaluations ran out within the last step
            return None
        certainty = float(logits.softmax(2).amax(2).mean())
        return Rollout(starts, episodes.placements, rewards, float(episodes.cost.mean()), certainty)

    def advantages(self, rewards: Floats) -> Floats:
        """Discounted returns less the baseline, scaled to unit spread."""
        returns = rewards.copy()
        for step in reversed(range(rewards.shape[1] - 1)):
            returns[:, step] += self.settings.discount * returns[:, step + 1]
        mean = returns.mean(axis=0)
        self.baseline = mean if self.baseline is None else mean + _BASELINE_MEMORY * (self.baseline - mean)
        advantages: Floats = returns - self.baseline
        return advantages / (advantages.std() or 1)

    def learn(self, rollout: Rollout) -> None:
        """One shuffled pass over the steps, in several updates: a budget allows few batches of episodes."""
        nodes, advantages = self.nodes, self.advantages(rollout.rewards)
        updates = min(advantages.size, max(_FEWEST_UPDATES, advantages.size // _STATES_PER_UPDATE))
        for states in np.array_split(self.search.rng.permutation(advantages.size), updates):
            if self.search.exhausted:
                return
            episode, node = np.divmod(states, nodes.num_nodes)
            visited = np.arange(nodes.num_nodes) < node[:, None]
            x = nodes.features(np.where(visited, rollout.actions[episode], rollout.starts[episode]), node)
            log_p = self.policy(torch.from_numpy(x), torch.from_numpy(node)).log_softmax(1)
            chosen = log_p[np.arange(len(node)), rollout.actions[episode, node].astype(np.int64)]
            gain = chosen * torch.from_numpy(advantages[episode, node]).float()
            entropy = -(log_p.exp() * log_p).sum(1)
            self.optimizer.zero_grad()
            (-(gain + self.settings.entropy * entropy).mean()).backward()
            self.optimizer.step()
