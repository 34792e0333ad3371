"""The step-by-step placement problem, for people who bring their own reinforcement learning."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from laplacer.cost import Scorer
from laplacer.cost.adapter import as_cost_model
from laplacer.cost.arguments import checked_rows
from laplacer.cost.model import CostModel, evaluator_of
from laplacer.cost.tables import index
from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Plan
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.rl.episodes import Episodes, Features, NodeGraph

Info = dict[str, Any]


def counted(
    model: CostModel, score: Callable[..., tuple[Floats, Floats]], *rows: Any
) -> tuple[Floats, Floats]:
    """`score(*rows)`, counted once on the model, where `place` reads an outside placer's evaluations."""
    before = model.rows_scored  # a subclass's `step_times` may count the rows too
    times, overflow = score(*rows)
    model.rows_scored = before + int(np.isfinite(times).sum())
    return times, overflow


class PlacementEnv:
    """Placeto's loop in Gymnasium's convention: visit each group once, and choose its device.

    An observation has one row per group, in the order of the visits, and `edge_index` joins those
    rows. Its columns are time, output bytes and memory (each as a share of the largest), a visited
    flag, a current flag, and the group's device, one-hot. An action is a device. The reward is the
    drop in step time in seconds, with a penalty for a placement that does not fit.
    """

    def __init__(self, simulator: Scorer) -> None:
        self.simulator = as_cost_model(simulator)
        self._nodes = NodeGraph(evaluator_of(self.simulator))
        self._episode: Episodes | None = None
        self.np_random = np.random.default_rng()
        self.num_actions = self._nodes.num_devices
        self.observation_shape = (self._nodes.num_nodes, self._nodes.num_features)
        self.edge_index = self._nodes.edge_index
        self.groups: Ints = ints(np.argsort(self._nodes.node_of_group))  # of the observation's rows

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Features, Info]:
        """Start from random devices, or from `options={"assignment": [a device per group]}`."""
        if unknown := [key for key in options or () if key != "assignment"]:
            raise LaplacerError(
                f"reset has no option {unknown[0]!r}. {suggest(str(unknown[0]), ['assignment'])}"
            )
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        if options:
            starts = checked_rows(self.simulator.graph, self.simulator.cluster, [options["assignment"]])
            starts = starts[:, self.groups]
        else:
            starts = self._nodes.random_placements(1, self.np_random)
        evaluator, orders = evaluator_of(self.simulator), index(self.simulator.order)[None]
        self._episode = Episodes(
            self._nodes, lambda rows, _: counted(self.simulator, evaluator.score, index(rows), orders), starts
        )
        return self._observe(self._episode)

    def step(self, action: Any) -> tuple[Features, float, bool, bool, Info]:
        """`(observation, reward, terminated, truncated, info)`. A barred device is penalized, not refused."""
        if self._episode is None or self._episode.done:
            raise LaplacerError("no episode is running. Call reset() first.")
        device = np.asarray(action).ravel()
        if device.dtype.kind not in "iu" or len(device) != 1 or not 0 <= device[0] < self.num_actions:
            raise LaplacerError(f"action = {action!r}. Give a device from 0 to {self.num_actions - 1}.")
        reward = float(self._episode.step(device)[0])
        observation, info = self._observe(self._episode)
        return observation, reward, self._episode.done, False, info

    def plan(self) -> Plan:
        """The current placement as a plan. Raises `NoFitError` if it does not fit."""
        if self._episode is None:
            raise LaplacerError("there is no placement yet. Call reset() first.")
        return self.simulator.plan(self._episode.placements[0, self._nodes.node_of_group])

    def close(self) -> None:
        """End the episode. Nothing else is held."""
        self._episode = None

    def _observe(self, episode: Episodes) -> tuple[Features, Info]:
        nodes = self._nodes
        info = {
            "step_time": float(episode.step_time[0]),
            "fits": bool(episode.overflow[0] == 0),
            "assignment": ints(episode.placements[0, nodes.node_of_group]),
            "action_mask": nodes.allowed[min(episode.current, nodes.num_nodes - 1)].copy(),
        }
        return nodes.features(episode.placements, episode.current)[:, 0], info
