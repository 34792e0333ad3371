"""`laplacer/Placement-v0`, Placeto's loop: each step moves one group of a complete placement."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from laplacer.cost.arguments import checked_rows
from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError
from laplacer.gym.lockstep import Devices, Infos, Lockstep
from laplacer.gym.problem import Problem
from laplacer.gym.single import SingleEnv
from laplacer.gym.vector import BatchedEnv
from laplacer.problem.arrays import Bools, Floats
from laplacer.rl.episodes import Episodes, Features, NodeGraph

if TYPE_CHECKING:
    from torch_geometric.data import Data

_VISITED = 3  # the column of `NodeGraph.features`


class PlacementEpisodes(Lockstep):
    """A reward is the drop in `Episodes.cost`, as a share of the time of all ops on one device."""

    name = "Placement-v0"
    reset_options = ("assignment",)

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem, count)
        self.nodes = nodes = NodeGraph(problem.evaluator, problem.labels)
        self.length, self.edge_index = nodes.num_nodes, nodes.edge_index
        self.observation_space = spaces.Box(0, 1, (nodes.num_nodes * nodes.num_features,), np.float32)

    def begin(self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]) -> None:
        if "assignment" in options:
            starts = np.tile(self._given_start(options["assignment"]), (self.count, 1))
        else:
            starts = np.concatenate([self.nodes.random_placements(1, rng) for rng in rngs])
        self.episodes = Episodes(self.nodes, lambda rows, _: self.problem.score(rows), starts)

    def advance(self, devices: Devices) -> Floats:
        return self.episodes.step(devices) / self.nodes.serial_time

    def allowed(self) -> Bools:
        return np.tile(self.nodes.allowed[self.episodes.current], (self.count, 1))

    def substitutes(self) -> Devices:
        """The group stays where it is."""
        return self.episodes.placements[:, self.episodes.current].astype(np.int64)

    def observe(self) -> tuple[Features, Infos]:
        episodes = self.episodes
        by_episode = self.nodes.features(episodes.placements, episodes.current).swapaxes(0, 1)
        return by_episode.reshape(self.count, -1), {
            "step_time": episodes.step_time.copy(),
            "fits": episodes.overflow == 0,
            "assignment": episodes.placements[:, self.nodes.node_of_group].astype(np.int32),
        }

    def to_pyg(self, observation: Features | None) -> "Data":
        import torch

        from laplacer.rl.stepwise_encoders import state_data

        x = self.nodes.costs if observation is None else observation.reshape(self.length, -1)
        data = state_data(self.nodes, x)
        if observation is not None:
            data.current = torch.arange(self.length) == int(x[:, _VISITED].sum())
        return data

    def _given_start(self, assignment: Any) -> Index:
        """From a device for each group to one for each node."""
        graph, node_of_group = self.problem.evaluator.graph, self.nodes.node_of_group
        (row,) = checked_rows(graph, self.problem.evaluator.cluster, [assignment])
        start: Index = row[np.unique(node_of_group, return_index=True)[1]]
        if len(apart := np.flatnonzero(start[node_of_group] != row)):
            raise LaplacerError(
                f"the assignment parts group {apart[0]} from those that `groups` merged it with. "
                "Start from an assignment of this environment, or leave `groups` out."
            )
        if len(barred := np.flatnonzero(~self.nodes.allowed[node_of_group, row])):
            raise LaplacerError(
                f"the assignment puts group {barred[0]} on device {row[barred[0]]}, against a pin or a bar. "
                f"Give it one of {np.flatnonzero(self.nodes.allowed[node_of_group[barred[0]]]).tolist()}."
            )
        return start


class Placement(SingleEnv):
    _kind = PlacementEpisodes


class VectorPlacement(BatchedEnv):
    _kind = PlacementEpisodes
