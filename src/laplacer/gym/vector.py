"""Many episodes whose plans are simulated in one batch, as a `gymnasium.vector.VectorEnv`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from laplacer.errors import LaplacerError, suggest
from laplacer.gym.lockstep import Infos, PlacementMixin
from laplacer.gym.problem import Problem, is_count
from laplacer.problem.arrays import Bools, Floats
from laplacer.rl.environment import Info
from laplacer.rl.episodes import Features


class BatchedEnv(PlacementMixin, VectorEnv[Features, Any, Any]):
    """A vector environment that gives what `SyncVectorEnv` would, for the same seeds and actions."""

    def __init__(
        self, num_envs: int = 1, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP, **options: Any
    ) -> None:
        if not is_count(num_envs):
            raise LaplacerError(f"num_envs = {num_envs!r}. Give a whole number from 1.")
        self.num_envs, self.autoreset_mode = int(num_envs), _mode(autoreset_mode)
        self.metadata = {"render_modes": [], "autoreset_mode": self.autoreset_mode}
        self._episodes = self._kind(Problem(**options), self.num_envs)
        self.single_observation_space = self._episodes.observation_space
        self.single_action_space = Discrete(self._episodes.num_devices)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._rngs = [seeding.np_random()[0] for _ in range(self.num_envs)]
        self._resets_next = False

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Features, Info]:
        """One seed stands for `seed`, `seed + 1` and so on."""
        options = dict(options or {})
        if not np.all(options.pop("reset_mask", True)):
            raise LaplacerError(
                "reset_mask leaves out some environments, but these all begin and end together. "
                'Reset them all, or use vectorization_mode="sync".'
            )
        if isinstance(seed, int | Integral):
            super().reset(seed=int(seed))
            seed = range(int(seed), int(seed) + self.num_envs)
        if seed is not None:
            if len(seed) != self.num_envs:
                raise LaplacerError(f"{len(seed)} seeds for {self.num_envs} environments. Give one for each.")
            for row, own in enumerate(seed):
                if own is not None:
                    self._rngs[row] = seeding.np_random(int(own))[0]
        observations, infos = self._episodes.reset(self._rngs, options)
        self._resets_next = False
        return observations, self._with_presence_masks(infos)

    def step(self, actions: Any) -> tuple[Features, Floats, Bools, Bools, Info]:
        if self._resets_next:
            observations, info = self.reset()
            terminated, truncated = np.zeros((2, self.num_envs), bool)
            return observations, np.zeros(self.num_envs), terminated, truncated, info
        observations, rewards, terminated, truncated, infos = self._episodes.step(actions)
        info, is_over = self._with_presence_masks(infos), not self._episodes.is_running
        self._resets_next = is_over and self.autoreset_mode is AutoresetMode.NEXT_STEP
        if is_over and self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = self._with_presence_masks(
                {"final_obs": np.fromiter(observations, object), "final_info": info}
            )
            observations, info = self.reset()
            info |= final
        return observations, rewards, terminated, truncated, info

    def action_masks(self) -> Bools:
        """`(num_envs, devices)`: those that each next action may name."""
        return self._episodes.action_masks()

    def _with_presence_masks(self, infos: Infos | Info) -> Info:
        """Gymnasium's `_key` says which environments have `key`. Here all do."""
        return infos | {f"_{key}": np.ones(self.num_envs, bool) for key in infos}


def _mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        remedy = suggest(str(mode), [known.value for known in AutoresetMode])
        raise LaplacerError(f"autoreset_mode = {mode!r} is not known. {remedy}") from None
