"""A step that is too long to draw op by op, with runs of ops for its spans."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.report.step import MOST_DRAWN, Step, Track

_SPANS, _MOST_LINKS = 100_000, 2_000  # about how many spans an outline has, and its most links


@dataclass(frozen=True, eq=False)
class _Outline(Step):
    whole: Step
    run: int  # ops in a span, on average

    def memory(self, device: int) -> tuple[Floats, Floats]:
        """The highest level of each run, so that no peak is lost."""
        times, levels = self.whole.memory(device)
        first = np.arange(0, len(times), 2 * self.run)  # an op's tensors come, and go
        return times[first], np.maximum.reduceat(levels, first) if len(first) else levels


def as_drawn(step: Step) -> Step:
    """The step itself, or an outline of it if it has too many ops to draw."""
    if sum(len(track.op) for track in step.devices.values()) <= MOST_DRAWN:
        return step
    tracks = step.tracks(_MOST_LINKS)
    run = math.ceil(sum(len(track.op) for track in tracks) / _SPANS)
    firsts = [_first_of_each_run(track, run) for track in tracks]
    count, names, joined = sum(map(len, firsts)), list[str](), []
    for track, first in zip(tracks, firsts, strict=True):
        last, ops = np.append(first[1:], len(track.op))[: len(first)] - 1, track.op % len(step.names)
        runs: Any = track.op[first] // len(step.names) * np.int64(count) + len(names) + np.arange(len(first))
        joined.append(
            track._replace(
                start=track.start[first],
                finish=np.maximum.reduceat(track.finish, first),
                kind=track.kind[first],
                op=runs,
                nbytes=np.add.reduceat(track.nbytes, first),
                critical=np.logical_or.reduceat(track.critical, first),
            )
        )
        names += map(partial(_label, step), ops[first].tolist(), ops[last].tolist(), (last - first).tolist())
    devices, links = len(step.devices), min(len(step.links), _MOST_LINKS)
    note = (
        f"There are too many ops to draw each, so a bar is a run of about {run}, with any waits among them."
    )
    if links < len(step.links):
        note += f" The trace has the {links:,} busiest links."
    return _Outline(
        plan=step.plan,
        cluster=step.cluster,
        graph_name=step.graph_name,
        seconds=step.seconds,
        names=names,
        modules=[""] * count,
        devices=dict(zip(step.devices, joined, strict=False)),
        links=joined[devices : devices + links],
        reductions=joined[devices + links :],
        caveats=[*step.caveats, note],
        whole=step,
        run=run,
    )


def _first_of_each_run(track: Track, run: int) -> Ints:
    """Half of the runs begin at even intervals. The others begin with a new kind, or after a long wait."""
    waits = np.where(np.diff(track.kind) != 0, np.inf, track.start[1:] - track.finish[:-1])
    even = np.arange(0, len(track.op), 2 * run)
    return ints(np.union1d(even, 1 + np.argsort(-waits, kind="stable")[: len(even)]))


def _label(step: Step, first: int, last: int, more: int) -> str:
    return f"{step.names[first]} … {step.names[last]} ({more + 1:,} ops)" if more else step.names[first]
