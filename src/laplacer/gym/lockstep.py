"""What all the environments share: episodes of one length, which begin together and end together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from laplacer.errors import LaplacerError
from laplacer.gym.problem import Problem, refuse_unknown
from laplacer.problem import Plan
from laplacer.problem.arrays import Bools, Floats, as_given
from laplacer.rl.episodes import Features

if TYPE_CHECKING:
    from torch_geometric.data import Data

Devices = NDArray[np.int64]
Infos = dict[str, NDArray[Any]]


class Lockstep(ABC):
    """The rules of an environment, for `count` episodes at once. Every array has a row for each episode."""

    name: ClassVar[str]
    reset_options: ClassVar[tuple[str, ...]] = ()
    observation_space: spaces.Space[Any]  # of one episode
    edge_index: NDArray[np.int64]
    length: int  # of an episode, in steps

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.count = problem, count
        self.num_devices = problem.evaluator.cluster.num_devices
        self.steps, self.is_running = 0, False
        self.masks: Bools | None = None

    @abstractmethod
    def begin(self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def advance(self, devices: Devices) -> Floats:
        """Take one step, with allowed devices only. A reward is NaN if the budget allowed no simulation."""

    @abstractmethod
    def allowed(self) -> Bools: ...

    @abstractmethod
    def substitutes(self) -> Devices:
        """For each episode, the device to use in place of an action that the mask forbids."""

    @abstractmethod
    def observe(self) -> tuple[Features, Infos]:
        """Observations and infos. They must be new arrays, since callers keep them."""

    @abstractmethod
    def to_pyg(self, observation: Features | None) -> "Data": ...

    def reset(
        self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None
    ) -> tuple[Features, Infos]:
        refuse_unknown("reset", options or (), self.reset_options)
        self.begin(rngs, options or {})
        self.steps, self.is_running = 0, True
        return self._observe_with_masks()

    def step(self, actions: Any) -> tuple[Features, Floats, Bools, Bools, Infos]:
        if not self.is_running:
            raise LaplacerError("no episode is running. Call reset() first.")
        wanted = self._checked(actions)
        is_allowed = self.action_masks()[np.arange(self.count), wanted]
        devices = wanted if is_allowed.all() else np.where(is_allowed, wanted, self.substitutes())
        rewards = self.advance(devices)
        self.steps += 1
        is_scored = ~np.isnan(rewards)
        terminated = is_scored & (self.steps == self.length)
        self.is_running = self.steps < self.length and not self.problem.search.exhausted
        truncated = ~terminated & (not self.is_running)
        observations, infos = self._observe_with_masks()
        return (
            observations,
            np.where(is_scored, rewards, 0.0),
            terminated,
            truncated,
            infos | {"device": devices},
        )

    def action_masks(self) -> Bools:
        if self.masks is None:
            raise LaplacerError("there is no group to place yet. Call reset() first.")
        return self.masks.copy()

    def _observe_with_masks(self) -> tuple[Features, Infos]:
        """A finished episode masks nothing, so that a vector's next actions can still be sampled."""
        is_over = self.steps == self.length
        self.masks = np.ones((self.count, self.num_devices), bool) if is_over else self.allowed()
        observations, infos = self.observe()
        return observations, infos | {"action_mask": self.masks.astype(np.int8)}

    def _checked(self, actions: Any) -> Devices:
        devices = as_given(actions).ravel()
        is_whole = devices.dtype.kind in "iu" and len(devices) == self.count
        if not is_whole or devices.min() < 0 or devices.max() >= self.num_devices:
            each = f" for each of the {self.count} environments" * (self.count > 1)
            raise LaplacerError(
                f"action = {actions!r}. Give a device from 0 to {self.num_devices - 1}{each}."
            )
        return devices.astype(np.int64)


class PlacementMixin:
    """What an environment, single or vector, offers beyond Gymnasium's interface."""

    _kind: ClassVar[type[Lockstep]]
    _episodes: Lockstep

    @property
    def edge_index(self) -> NDArray[np.int64]:
        """`(2, edges)`, between the nodes of `to_pyg`."""
        return self._episodes.edge_index

    @property
    def exhausted(self) -> bool:
        """Whether the budget is spent."""
        return self._episodes.problem.search.exhausted

    def to_pyg(self, observation: Features | None = None) -> "Data":
        """The graph for an encoder. One episode's observation marks the node to be placed, in `current`."""
        if observation is not None:
            observation, shape = as_given(observation), self._episodes.observation_space.shape
            if observation.shape != shape:
                raise LaplacerError(
                    f"the observation has shape {observation.shape}. Give one episode's, of shape {shape}."
                )
        return self._episodes.to_pyg(observation)

    def plan(self) -> Plan:
        """The best plan of all episodes so far. Raises `NoFitError` if none fits."""
        return self._episodes.problem.plan(self._episodes.name)
