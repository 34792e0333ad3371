"""One step under a strategy, simulated in full."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.cost.strategies.memory import Memory, memory_of, state_by_rank
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.cost.strategies.tasks import SEND, Labels, StepTasks, layer_tasks, stage_sends, stage_tasks
from laplacer.lowering.strategies.parallelism import Parallelism, Stages
from laplacer.problem import Strategy
from laplacer.problem.arrays import Floats, floats


@dataclass(frozen=True, eq=False)
class StrategyStep:
    times: RankTimes
    stages: Stages

    @property
    def way(self) -> Parallelism:
        return self.times.way

    @cached_property
    def strategy(self) -> Strategy:
        return self.way.with_stages(self.stages)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.times.job, self.way, self.stages)

    def _tasks(self) -> StepTasks:
        passes = self.times.passes(self.stages)
        if self.way.pipeline == 1:
            return layer_tasks(self.times, passes)
        return stage_tasks(self.times, passes, self.stages)

    def timeline(self) -> tuple[Labels, Floats, Floats]:
        """Every task, with its start and finish. It is not kept, since a search holds many steps."""
        tasks = self._tasks()
        return tasks.labels(), *tasks.run()

    @cached_property
    def step_time(self) -> float:
        return float(self._tasks().run()[1].max())

    @cached_property
    def optimizer_time(self) -> float:
        costs, ranks = self.times.costs, self.way.pipeline
        tensors = floats(np.bincount(self.stages.of_layer % ranks, costs.trained_tensors, ranks))
        return self.times.update_seconds(state_by_rank(costs, self.stages, ranks).trained, tensors)

    @cached_property
    def token_time(self) -> float:
        """The time of one decoding step. A token cannot begin until the one before has left the pipeline."""
        if (job := self.times.job.decoding) is None:
            return 0.0
        decoding = StrategyStep(RankTimes(job, self.way), self.stages)
        busy = decoding.by_rank(decoding.times.passes().seconds)
        _, sends, _ = stage_sends(decoding.times, self.stages)[0]
        through = busy.sum() / self.way.schedule.microbatches + sends.sum()
        return decoding.step_time if self.way.pipeline == 1 else float(max(through, busy.max()))

    @cached_property
    def seconds(self) -> float:
        """What a search minimises."""
        return self.step_time + self.optimizer_time + self.token_time * self.times.job.decoding_steps

    def by_rank(self, by_pass: Floats) -> Floats:
        """Sum a field of `Passes` over a step, for each pipeline rank."""
        rank_of = self.stages.of_layer % self.way.pipeline
        own = by_pass.sum(axis=0)[rank_of, np.arange(len(rank_of))]
        return floats(np.bincount(rank_of, own, self.way.pipeline) * self.way.schedule.microbatches)

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """Where the time of a step and its update goes, as the mean over the pipeline's ranks."""
        passes, (labels, start, finish) = self.times.passes(self.stages), self.timeline()
        busy, computing, recomputing, summing, _ = (float(self.by_rank(each).mean()) for each in passes)
        is_pass = labels.kind < SEND
        waiting = self.step_time - busy
        if self.way.pipeline > 1:  # data parallelism shows only before the first pass and after the last
            exposed = float(start[is_pass].min() + self.step_time - finish[is_pass].max())
        else:
            exposed = waiting
        traffic = "data-parallel collectives" if self.way.data > 1 else "summing a tied weight's gradient"
        return {
            "computing": computing - recomputing,
            "recomputing": recomputing,
            "tensor-parallel collectives": summing,
            "copies to and from the host" if self.way.offload else traffic: exposed,
            "waiting in the pipeline": waiting - exposed,
            "waiting for Python": busy - computing - summing,
            "the optimizer": self.optimizer_time,
            "decoding": self.token_time * self.times.job.decoding_steps,
        }
