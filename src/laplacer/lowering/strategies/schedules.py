"""The order in which a rank of a pipeline runs its passes, as in `torch.distributed.pipelining`."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from laplacer.problem.arrays import Floats, Ints, floats, ints

# Under `zero_bubble`, the weights' gradients are a pass of their own, which can wait.
FORWARD, BACKWARD, WEIGHTS = range(3)
LOOPED = ("interleaved", "zero_bubble")  # a rank may have several stages


class Schedule(NamedTuple):
    name: str
    ranks: int
    virtual_stages: int  # of each rank. Stage `s` is on rank `s % ranks`
    microbatches: int
    is_training: bool

    @property
    def stages(self) -> int:
        return self.ranks * self.virtual_stages

    @property
    def passes(self) -> int:
        return 1 if not self.is_training else 3 if self.name == "zero_bubble" else 2

    @property
    def rounds(self) -> int:
        """The number of rounds.

        A rank takes a round of micro-batches through one stage, and then the next.
        """
        return max(self.microbatches // self.ranks, 1) if self.name in LOOPED else 1


class Actions(NamedTuple):
    """One rank's passes, in the order that it runs them."""

    kind: Ints
    stage: Ints
    microbatch: Ints


def actions_of(schedule: Schedule, rank: int) -> Actions:
    """A rank's passes. After some forward passes to warm up, forward and backward passes alternate."""
    name, ranks, chunks, microbatches, _ = schedule
    steps, per_round = np.arange(chunks * microbatches), microbatches // schedule.rounds
    chunk = steps // per_round % chunks
    microbatch = steps // (per_round * chunks) * per_round + steps % per_round
    ahead = (chunks - 1) * per_round + (ranks - 1 - rank) * (2 if name == "interleaved" else 1)
    turns = (steps - (len(steps) if name == "gpipe" else ahead), steps, steps + rank)[: schedule.passes]
    order = np.argsort(np.concatenate(turns), kind="stable")
    kind, step = np.divmod(order, len(steps))
    stage = np.where(kind == FORWARD, chunk[step], chunks - 1 - chunk[step]) * ranks + rank
    return Actions(ints(kind), ints(stage), ints(microbatch[step]))


class InFlight(NamedTuple):
    """The situations of each rank in which its memory may peak."""

    running: Ints  # (ranks, situations): the stage whose pass is running
    waiting: Floats  # (ranks, situations, virtual stages): other micro-batches whose activations are held


@lru_cache(maxsize=256)
def in_flight(schedule: Schedule) -> InFlight:
    if schedule.is_training and schedule.name != "gpipe":  # these repeat, once the pipeline is full
        schedule = schedule._replace(
            microbatches=min(schedule.rounds, 4) * (schedule.microbatches // schedule.rounds)
            if schedule.name in LOOPED
            else min(schedule.microbatches, schedule.ranks)
        )
    found = [_situations(schedule, rank) for rank in range(schedule.ranks)]
    table = np.stack([np.resize(rows, (max(map(len, found)), rows.shape[1])) for rows in found])
    return InFlight(ints(table[..., 0]), floats(table[..., 1:]))


def _situations(schedule: Schedule, rank: int) -> Ints:
    """A row for each moment at which the rank's memory may peak: its stage, and the waiting counts.

    Of a run of like passes, only the one that holds the most is listed.
    """
    kind, stage, _ = actions_of(schedule, rank)
    own = np.eye(schedule.virtual_stages, dtype=int)[stage // schedule.ranks]
    is_last = (kind == schedule.passes - 1) & schedule.is_training
    held = np.cumsum(own * ((kind == FORWARD).astype(int) - is_last)[:, None], axis=0)
    rows = np.column_stack([stage, held - own * ~is_last[:, None]])
    repeats = np.append(False, (kind[1:] == kind[:-1]) & (stage[1:] == stage[:-1]))
    return ints(np.unique(rows[~np.where(kind == FORWARD, np.roll(repeats, -1), repeats)], axis=0))
