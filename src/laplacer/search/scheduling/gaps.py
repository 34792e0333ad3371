"""Each device's idle gaps, so that a list scheduler can insert an op before ones already placed."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.tables import Index
from laplacer.jit import step
from laplacer.problem.arrays import Floats
from laplacer.timing import finish_time, later

MAX_GAPS = 512  # per device; forgetting the oldest keeps wide graphs linear


class Gaps(NamedTuple):
    """Sorted by time. A device's last gap never ends."""

    length: Index  # (devices,)
    begin: Floats  # (devices, MAX_GAPS)
    end: Floats


def new_gaps(devices: int) -> Gaps:
    return Gaps(np.zeros(devices, np.uint32), np.zeros((devices, MAX_GAPS)), np.zeros((devices, MAX_GAPS)))


@step
def reset_gaps(gaps: Gaps) -> None:
    for device in range(len(gaps.length)):
        gaps.length[device], gaps.begin[device, 0], gaps.end[device, 0] = 1, 0.0, np.inf


@step
def find_gap(gaps: Gaps, device: int, ready: float, seconds: float) -> int:
    """The earliest gap that holds an op which is ready at `ready`."""
    gap = int(np.int64(gaps.length[device]) - 1)
    while gap > 0 and gaps.end[device, gap - 1] >= ready + seconds:
        gap -= 1
    while finish_time(ready, gaps.begin[device, gap], seconds) > gaps.end[device, gap]:
        gap += 1
    return gap


@step
def _shift(gaps: Gaps, device: int, first: int, by: int) -> None:
    """Move the gaps from `first` on by `by` places."""
    count = np.int64(gaps.length[device])
    for offset in range(count - first):
        gap = count - 1 - offset if by > 0 else first + offset
        gaps.begin[device, gap + by] = gaps.begin[device, gap]
        gaps.end[device, gap + by] = gaps.end[device, gap]
    gaps.length[device] = count + by


@step
def occupy(gaps: Gaps, device: int, ready: float, seconds: float) -> tuple[float, float]:
    """Run an op in the earliest gap that holds it. Returns its start and its finish."""
    gap = find_gap(gaps, device, ready, seconds)
    start = later(ready, gaps.begin[device, gap])
    if start > gaps.begin[device, gap]:
        _shift(gaps, device, gap, 1)
        gaps.end[device, gap] = start
        gap += 1
    gaps.begin[device, gap] = start + seconds
    if gaps.length[device] == MAX_GAPS:
        _shift(gaps, device, MAX_GAPS // 2, -(MAX_GAPS // 2))
    return start, start + seconds
