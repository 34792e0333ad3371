"""Choosing the blocks of each stage and the recomputation, so that a strategy fits and is balanced."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.cost.strategies.memory import memory_of
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.lowering.strategies.parallelism import Stages
from laplacer.problem import Strategy
from laplacer.problem.arrays import Floats, Ints, floats, ints

_TARGETS = 3  # the ranks that a block may be offered to, before a move is given up
_HOPELESS = 1.15  # moving blocks cannot rescue a strategy that needs this many times the ranks' memory


@dataclass(frozen=True, eq=False)
class StageChooser:
    times: RankTimes
    given: Strategy

    @cached_property
    def _limits(self) -> Floats:
        return self.times.job.memory_limits(self.times.way.devices)

    @cached_property
    def _recomputations(self) -> list[int | str]:
        job, way = self.times.job, self.times.way
        if self.given.recompute is not None:
            return [self.given.recompute]
        is_split = way.schedule.name == "zero_bubble" and way.pipeline > 1
        may_recompute = job.is_training and job.anatomy.layers.blocks and not is_split
        kinds: list[int | str] = ["none", "full"] if job.is_compiled else ["none", "selective", "full"]
        return kinds if may_recompute else ["none"]

    def excess(self, stages: Stages) -> Floats:
        """The bytes over each pipeline rank's limit. They are negative where there is room."""
        return memory_of(self.times.job, self.times.way, stages).peaks - self._limits

    @cached_property
    def thriftiest(self) -> Stages:
        """An even split, with the most recomputation that is allowed."""
        blocks, count = len(self.times.job.anatomy.layers.blocks), self.times.way.schedule.stages
        fewest = self._fewest_blocks(blocks, count)
        spare, turn = blocks - fewest.sum(), np.argsort(np.argsort(fewest, kind="stable"))
        even = fewest + spare // count + (turn < spare % count)
        return Stages(self.given.stage_blocks or tuple(even.tolist()), self._recomputations[-1])

    @staticmethod
    def _fewest_blocks(blocks: int, stages: int) -> Ints:
        """The fewest blocks of each stage. The first and the last need none: they have the model's ends."""
        return ints([0, *[1] * (stages - 2), 0] if stages > 1 else [blocks])

    def is_hopeless(self) -> bool:
        return bool(self.excess(self.thriftiest).sum() > (_HOPELESS - 1) * self._limits.sum())

    def options(self) -> Iterator[Stages]:
        """The stages that fit. Nothing is recomputed unless memory is short, and then as little as can be."""
        for recompute in self._recomputations:
            balanced = self._balanced(recompute)
            if (stages := self._improved(balanced)) is None:
                continue
            if recompute == "full" and self.given.recompute is None:
                stages = self._with_fewest_recomputed(stages)
            yield stages
            if recompute == "none" and self.excess(balanced).max() <= 0:
                return

    def _with_fewest_recomputed(self, full: Stages) -> Stages:
        counts = range(1, max(full.stage_blocks))
        first = bisect_left(counts, True, key=lambda n: self.excess(Stages(full.stage_blocks, n)).max() <= 0)
        return (
            full if first == len(counts) else self._improved(Stages(full.stage_blocks, counts[first])) or full
        )

    def _balanced(self, recompute: int | str) -> Stages:
        """Each block in turn goes to the rank that is then done soonest, as if all blocks were alike."""
        way, even = self.times.way, Stages(self.thriftiest.stage_blocks, recompute)
        if self.given.stage_blocks or way.pipeline == 1:
            return even
        seconds = self.times.passes(even).seconds.sum(axis=0)
        block, blocks = seconds[:, 1:-1].mean(axis=1), seconds.shape[1] - 2
        counts = self._fewest_blocks(blocks, way.schedule.stages).reshape(-1, way.pipeline)
        loads = counts * block
        loads[0, 0], loads[-1, -1] = loads[0, 0] + seconds[0, 0], loads[-1, -1] + seconds[-1, -1]
        for _ in range(blocks - counts.sum()):
            # A tie goes to the later rank, which has fewer micro-batches in flight.
            rank = way.pipeline - 1 - (loads.sum(axis=0) + block)[::-1].argmin()
            own = loads[:, rank].argmin()
            counts[own, rank], loads[own, rank] = counts[own, rank] + 1, loads[own, rank] + block[rank]
        return Stages(tuple(counts.ravel().tolist()), recompute)

    def _improved(self, stages: Stages) -> Stages | None:
        """Blocks leave the fullest rank until all fit, and then the slowest. `None` if they never fit."""
        if self.given.stage_blocks or self.times.way.pipeline == 1:
            return stages if self.excess(stages).max() <= 0 else None
        ranks, layers = self.times.way.pipeline, np.arange(len(stages.of_layer))
        everywhere = Stages(stages.stage_blocks, stages.kind)
        plain, recomputed = (self.times.passes(each).seconds.sum(axis=0) for each in (None, everywhere))

        def judge(each: Stages) -> tuple[list[float], Floats]:
            """A key to minimise, excess bytes and then loads, and each rank's part in what matters now."""
            rank_of, excess = each.of_layer % ranks, self.excess(each)
            seconds = np.where(each.is_recomputed, recomputed, plain)[rank_of, layers]
            loads, over = floats(np.bincount(rank_of, seconds, ranks)), float(excess.clip(0).sum())
            slowest_first = np.sort(loads)[::-1].astype(np.float32)  # so that rounding is no improvement
            return [over, *slowest_first.tolist()], excess if over else loads

        flaws, burden = judge(stages)
        while True:
            moves = ((*judge(each), each) for each in self._moves(stages, burden))
            if (better := next((move for move in moves if move[0] < flaws), None)) is None:
                return None if flaws[0] else stages
            flaws, burden, stages = better

    def _moves(self, stages: Stages, burden: Floats) -> Iterator[Stages]:
        counts, source = np.reshape(stages.stage_blocks, (-1, len(burden))), int(burden.argmax())
        spare = (counts - self._fewest_blocks(counts.sum(), counts.size).reshape(counts.shape))[:, source]
        for target in np.argsort(burden, kind="stable")[:-1][:_TARGETS] if spare.any() else ():
            moved = counts.copy()
            moved[spare.argmax(), source] -= 1
            moved[counts[:, target].argmin(), target] += 1
            yield Stages(tuple(moved.ravel().tolist()), stages.recompute)
