"""One episode at a time, as a `gymnasium.Env`."""

from typing import Any

import gymnasium
import numpy as np

from laplacer.gym.lockstep import Infos, PlacementMixin
from laplacer.gym.problem import Problem
from laplacer.problem.arrays import Bools
from laplacer.rl.environment import Info
from laplacer.rl.episodes import Features


class SingleEnv(PlacementMixin, gymnasium.Env[Features, np.int64]):
    def __init__(self, **options: Any) -> None:
        self._episodes = self._kind(Problem(**options), 1)
        self.observation_space = self._episodes.observation_space
        self.action_space = gymnasium.spaces.Discrete(self._episodes.num_devices)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Features, Info]:
        super().reset(seed=seed)
        observations, infos = self._episodes.reset([self.np_random], options)
        return observations[0], _of_the_one_episode(infos)

    def step(self, action: Any) -> tuple[Features, float, bool, bool, Info]:
        observations, rewards, terminated, truncated, infos = self._episodes.step(action)
        return (
            observations[0],
            float(rewards[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            _of_the_one_episode(infos),
        )

    def action_masks(self) -> Bools:
        """The devices that the next action may name, by the name that MaskablePPO looks for."""
        mask: Bools = self._episodes.action_masks()[0]
        return mask


def _of_the_one_episode(infos: Infos) -> Info:
    return {key: rows[0] if rows.ndim > 1 else rows[0].item() for key, rows in infos.items()}
