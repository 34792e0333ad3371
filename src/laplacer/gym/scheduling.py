"""`laplacer/Scheduling-v0`, the guided list decoder: each step gives the next group its device."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from laplacer.cost import Simulator
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.model import evaluator_of
from laplacer.gym.lockstep import Devices, Infos, Lockstep
from laplacer.gym.problem import Problem
from laplacer.gym.single import SingleEnv
from laplacer.gym.vector import BatchedEnv
from laplacer.problem.arrays import Bools, Floats
from laplacer.rl.decoder import Paused, decode_to_next_choice
from laplacer.rl.episodes import Features
from laplacer.rl.features import FEATURES, new_outlook
from laplacer.search import clock
from laplacer.search.scheduling.partial_schedule import new_partial_schedule
from laplacer.search.scheduling.ranked import order_by_start
from laplacer.search.tracker import penalized

if TYPE_CHECKING:
    from torch_geometric.data import Data

_LIMIT = 50.0  # beyond any real feature; the same for all graphs, so that a policy can move between them


class SchedulingEpisodes(Lockstep):
    """A reward is minus the rise of the projected end, as a share of the time of all ops on one device.

    The projected end is the latest start + upward rank so far, as in `delays_after`. The last step puts the
    simulated, penalised step time in its place, so the rewards add up to minus that.
    """

    name = "Scheduling-v0"

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem, count)
        with clock.stopped():  # it imports torch, and imports are free
            from laplacer.rl.instance import prepare
            from laplacer.rl.policy import isolated_torch

        merged = _merged(problem)
        with isolated_torch(0):  # on one thread: torch's pool hangs in the forked workers of an async vector
            self.instance = instance = prepare(merged)
        self.tables, self.length = merged.tables, merged.graph.num_groups
        self.edge_index = instance.data.edge_index.numpy().copy()
        self.serial_time = float(problem.evaluator.total_seconds.min()) or 1.0
        self.merged_group = np.empty(problem.evaluator.graph.num_groups, np.int64)
        self.merged_group[problem.evaluator.graph.group_of] = merged.graph.group_of

        # The ranking is fixed, so every episode meets the groups in the same order.
        first_places = np.unique(merged.graph.group_of[instance.ranking.ops], return_index=True)[1]
        self.node_of_step = instance.node_of_group.numpy()[np.argsort(first_places)]
        nodes = np.hstack([instance.data.x.numpy(), instance.data.lpca.numpy()])[self.node_of_step]
        progress = np.linspace(0, 1, self.length + 1)
        self.step_features = np.column_stack([np.pad(nodes, ((0, 1), (0, 0))), progress]).astype(np.float32)
        width = self.num_devices * (len(FEATURES) + 1) + self.step_features.shape[1]
        self.observation_space = spaces.Box(-_LIMIT, _LIMIT, (width,), np.float32)

        self.starts = np.zeros((count, merged.graph.num_ops))
        self.schedules = [new_partial_schedule(self.tables, insertion=True) for _ in range(count)]
        self.outlooks = [new_outlook(self.tables, instance.hints) for _ in range(count)]
        self.here = -1  # the place in the ranking that awaits a choice

    def begin(self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]) -> None:
        self.here, self.projected = -1, np.zeros(self.count)
        self.result: Infos = {}
        self._decode(np.zeros(self.count, np.int64))

    def advance(self, devices: Devices) -> Floats:
        before, first = self.projected, self.here
        self._decode(devices)
        if self.here == len(self.instance.ranks):
            self.projected = self._simulate()
        else:
            ops = self.instance.ranking.ops[first : self.here]
            starts = np.array([schedule.start[ops] for schedule in self.schedules])
            self.projected = np.maximum(before, (starts + self.instance.ranks[ops]).max(axis=1))
        rewards: Floats = (before - self.projected) / self.serial_time
        return rewards

    def allowed(self) -> Bools:
        return np.array([outlook.open for outlook in self.outlooks])

    def substitutes(self) -> Devices:
        """The allowed device on which the group's first op would finish soonest."""
        finish = np.where(self.allowed(), [outlook.finish for outlook in self.outlooks], np.inf)
        devices: Devices = finish.argmin(axis=1)
        return devices

    def observe(self) -> tuple[Features, Infos]:
        """Each device's features, each device's mask, the node's features and position, and the progress."""
        masks_at, node_at = self.num_devices * len(FEATURES), self.num_devices * (len(FEATURES) + 1)
        observations = np.zeros((self.count, node_at + self.step_features.shape[1]), np.float32)
        observations[:, node_at:] = self.step_features[self.steps]
        if self.steps == self.length:
            return observations, self.result
        observations[:, :masks_at] = [outlook.features.ravel() for outlook in self.outlooks]
        observations[:, masks_at:node_at] = self.masks
        return observations.clip(-_LIMIT, _LIMIT), {
            "node": np.full(self.count, self.node_of_step[self.steps])
        }

    def to_pyg(self, observation: Features | None) -> "Data":
        import torch

        # `clone` would use torch's pool.
        data = copy.copy(self.instance.data).apply(lambda rows: torch.from_numpy(rows.numpy().copy()))
        if observation is not None:
            steps = round(float(observation[-1]) * self.length)
            data.current = torch.zeros(data.num_nodes, dtype=torch.bool)
            data.current[self.node_of_step[steps : steps + 1].tolist()] = True
        return data

    def _decode(self, devices: Devices) -> None:
        here = self.here
        for row, device in enumerate(devices.tolist()):
            paused = Paused(self.instance.ranking, self.instance.hints, self.outlooks[row], self.starts[row])
            self.here = decode_to_next_choice(self.tables, self.schedules[row], paused, here, device)

    def _simulate(self) -> Floats:
        assignments = np.array([schedule.assignment[self.merged_group] for schedule in self.schedules])
        times, overflow = self.problem.score(assignments, order_by_start(self.instance.ranking, self.starts))
        self.result = {"step_time": times, "fits": overflow == 0, "assignment": assignments.astype(np.int32)}
        return penalized(times, overflow)


def _merged(problem: Problem) -> Evaluator:
    """An evaluator with the groups that `groups=` merged. It serves decoding, and scores nothing."""
    evaluator = problem.evaluator
    if problem.labels is None:
        return evaluator
    model = Simulator(evaluator.graph.merge_groups(problem.labels), evaluator.cluster)
    if "op_seconds" in evaluator.replaced:
        model.op_seconds = evaluator.tables.times.by_device()
    return evaluator_of(model)


class Scheduling(SingleEnv):
    _kind = SchedulingEpisodes


class VectorScheduling(BatchedEnv):
    _kind = SchedulingEpisodes
