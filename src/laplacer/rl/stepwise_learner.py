"""One policy in Placeto's loop, and its REINFORCE updates."""

from typing import NamedTuple

import numpy as np
import torch

from laplacer.cost.tables import Index
from laplacer.problem.arrays import Floats
from laplacer.rl.episodes import CountedScore, Episodes, NodeGraph
from laplacer.rl.stepwise_encoders import StateEncoder
from laplacer.rl.stepwise_policy import StepwisePolicy
from laplacer.rl.stepwise_settings import StepwiseSettings
from laplacer.search import Search

_SIBLINGS = 4  # episodes that share a start, and are each other's baseline
_EPISODES_PER_UPDATE, _FEWEST_UPDATES = 2, 4
_REPLAYED_SHARE = 0.4  # of a batch's steps
_COOLING_EPISODES = 700  # after which the bonus has fallen to a quarter, and the learning rate to a half
_CLIP = 0.3  # as in PPO: an update stops pushing a choice whose probability has changed by this share
_MARKUP_STEP, _MOST_MARKUP = 1.1, 4.0
_CALIBRATION_STATES = 64


class Rollout(NamedTuple):
    starts: Index  # (episodes, nodes)
    actions: Index  # (episodes, nodes): step i places node i
    chances: Floats  # (episodes, nodes) that the actions had
    rewards: Floats  # (episodes, nodes)
    final_cost: float  # the mean over episodes
    certainty: float  # the mean probability of the likeliest device
    fitting: float  # the share of episodes that ended within memory


class Learner:
    """A policy and its optimizer. Its schedules go by episodes, so a longer run begins as a shorter one."""

    def __init__(
        self, search: Search, nodes: NodeGraph, encoder: StateEncoder, settings: StepwiseSettings
    ) -> None:
        self.search, self.nodes, self.settings = search, nodes, settings
        self.policy = StepwisePolicy(nodes, encoder, settings.hidden).eval()
        current = search.rng.integers(nodes.num_nodes, size=_CALIBRATION_STATES)
        x = nodes.features(nodes.random_placements(len(current), search.rng), current)
        self.policy.calibrate(x, torch.from_numpy(current))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), settings.learning_rate, fused=True)
        self.episodes, self.markup = 0, 1.0

    @torch.no_grad()
    def play(self, count: int) -> Rollout | None:
        """`count` episodes in lockstep from random placements, or None if the budget ends first."""
        search, nodes = self.search, self.nodes
        starts = nodes.random_placements(count, search.rng)[np.arange(count) // _SIBLINGS]
        episodes = Episodes(nodes, CountedScore(search, count), starts, self.markup)
        noise = search.rng.gumbel(size=(nodes.num_nodes, count, nodes.num_devices))
        logits, rewards = torch.empty(noise.shape), np.empty(starts.shape)
        self.policy.eval()
        for node in range(nodes.num_nodes):
            if search.exhausted:
                return None
            logits[node] = self.policy(nodes.features(episodes.placements, node), torch.full((count,), node))
            rewards[:, node] = episodes.step((logits[node].numpy() + noise[node]).argmax(axis=1))
        if not np.isfinite(rewards).all():  # the evaluations ran out within the last step
            return None
        odds, episodes.markup = logits.double().softmax(2).transpose(0, 1).numpy(), 1.0
        return Rollout(
            starts=starts,
            actions=episodes.placements,
            chances=np.take_along_axis(odds, episodes.placements[..., None], axis=2)[..., 0],
            rewards=rewards,
            final_cost=float(episodes.cost.mean()),
            certainty=float(odds.max(axis=2).mean()),
            fitting=float((episodes.overflow == 0).mean()),
        )

    def learn(self, rollout: Rollout) -> None:
        """Several updates, each on a sample of the batch's steps.

        Most steps take the likeliest device, and so have almost no gradient. Steps are therefore drawn by
        the size of theirs, and weighed by the inverse.
        """
        settings, cooling = self.settings, (1 + self.episodes / _COOLING_EPISODES) ** -2
        unit = self.nodes.serial_time / self.nodes.num_nodes
        gains, bonus = advantages(rollout.rewards, settings.discount) / unit, settings.entropy * cooling
        sizes = (np.abs(gains) * (1.01 - rollout.chances) + bonus / 2 + 1e-9).ravel()
        updates = max(_FEWEST_UPDATES, len(gains) // _EPISODES_PER_UPDATE)
        shape = updates, int(np.ceil(_REPLAYED_SHARE * gains.size / updates))
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * cooling**0.5
        self.policy.train()
        for steps in self.search.rng.choice(gains.size, shape, p=sizes / sizes.sum()):
            if self.search.exhausted:
                return
            objectives = self._objectives(rollout, steps, gains, bonus)
            self.optimizer.zero_grad()
            (-(objectives * torch.from_numpy(sizes.mean() / sizes[steps])).mean()).backward()
            self.optimizer.step()
        self.episodes += len(rollout.starts)
        # Where memory forces a split, a policy would else settle on a plan that is fast and nearly fits.
        change = _MARKUP_STEP if rollout.fitting < 0.5 else _MARKUP_STEP ** (-cooling / 2)
        self.markup = float(np.clip(self.markup * change, 1, _MOST_MARKUP))

    def _objectives(self, rollout: Rollout, steps: np.ndarray, gains: Floats, bonus: float) -> torch.Tensor:
        """The bonus is for the mean log-probability. Unlike entropy's, its pull lasts in a certain policy."""
        nodes = self.nodes
        episode, node = np.divmod(steps, nodes.num_nodes)
        visited = np.arange(nodes.num_nodes) < node[:, None]
        x = nodes.features(np.where(visited, rollout.actions[episode], rollout.starts[episode]), node)
        log_p = self.policy(x, torch.from_numpy(node)).log_softmax(1)
        chosen = log_p[np.arange(len(node)), rollout.actions[episode, node].astype(np.int64)]
        ratio = chosen.exp() / torch.from_numpy(rollout.chances[episode, node])
        gain, is_open = torch.from_numpy(gains[episode, node]), torch.from_numpy(nodes.allowed[node])
        clipped = torch.minimum(ratio * gain, ratio.clamp(1 - _CLIP, 1 + _CLIP) * gain)
        return clipped + bonus * (log_p * is_open).sum(1) / is_open.sum(1).clamp(min=1)


def advantages(rewards: Floats, discount: float) -> Floats:
    """Discounted returns, less the mean of the other episodes that had the same start."""
    returns = rewards.copy()
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += discount * returns[:, step + 1]
    start = np.arange(len(returns)) // _SIBLINGS
    others = (start[:, None] == start) & ~np.eye(len(start), dtype=bool)
    excess: Floats = returns - others @ returns / np.maximum(others.sum(axis=1, keepdims=True), 1)
    return excess
