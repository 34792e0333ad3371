"""Incremental re-simulation: scoring an edit from a few windows of the order alone.

The step time is a longest path. For a window, what comes before is summed up by when each device
and link becomes free, and what comes after by each one's tail: the longest path from there to the
end. Re-simulating the window between the two is exact for edits inside it. A group's forward and
backward ops lie in different windows; their gains are added, which is exact when every path runs
through the loss and an estimate otherwise, so the search checks each batch of edits in full.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.host import issue
from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import WalkTimes, clear, compute, copy_into, send
from laplacer.jit import routine, step
from laplacer.problem.arrays import Bools, Floats
from laplacer.search.annealing.draft import CrossGroupReads, Draft, already_sent
from laplacer.timing import later

MAX_WINDOWS = 6
_GRAIN = 8  # windows are made of stretches of this many positions


class Windows(NamedTuple):
    """Rows are windows, but for one more row of working space."""

    begin: Index
    end: Index
    value: Floats  # the step time if only this window had been edited
    trial: Floats  # `value` with the move under trial
    floor: Floats  # the longest path that avoids the window
    device_free: Floats  # (windows, devices and host threads) on entry
    link_free: Floats
    device_tail: Floats  # (windows, devices and host threads) on exit
    link_tail: Floats
    send_tail: Floats  # (ops,) the longest path on from an op's transfers beyond its window
    tail: Floats  # (ops,) working space
    through: Floats  # (ops,) the longest path through each op in a window, as the round began
    finish: Floats  # (ops,) in the latest re-simulation
    used_links: Index  # with `used_from`, what a re-simulation must put back in `link_free`
    used_from: Floats
    covered: Bools  # (stretches,)
    movable: Bools  # (groups,)


def new_windows(tables: Tables) -> Windows:
    rows, ops = MAX_WINDOWS + 1, len(tables.group_of)
    links = int(tables.link_of.max()) + 1
    return Windows(
        begin=np.zeros(rows, np.uint32),
        end=np.zeros(rows, np.uint32),
        value=np.zeros(rows),
        trial=np.zeros(rows),
        floor=np.zeros(rows),
        device_free=tables.new_clocks(rows),
        link_free=np.zeros((rows, links)),
        device_tail=tables.new_clocks(rows),
        link_tail=np.zeros((rows, links)),
        send_tail=np.zeros(ops),
        tail=np.zeros(ops),
        through=np.zeros(ops),
        finish=np.zeros(ops),
        used_links=np.zeros(len(tables.inputs), np.uint32),
        used_from=np.zeros(len(tables.inputs)),
        covered=np.zeros(ops // _GRAIN + 1, bool),
        movable=np.zeros(len(tables.state), bool),
    )


@routine
def cover(tables: Tables, draft: Draft, windows: Windows, begin: int, end: int, whole_groups: bool) -> int:
    """Lay windows over positions `begin` to `end` and, if asked, the other ops of the groups there.

    Returns how many; 0 if they would be too many or cover too much to be of use.
    """
    clear(windows.covered)
    for here in range(begin, end):
        windows.covered[here // _GRAIN] = True
        group = tables.group_of[draft.order[here]]
        members = np.int64(tables.member_start[group + 1]) - tables.member_start[group]
        if whole_groups and members <= end - begin:
            for member in range(tables.member_start[group], tables.member_start[group + 1]):
                windows.covered[draft.ledger.position[tables.members[member]] // _GRAIN] = True
    count = total = 0
    for stretch in range(len(windows.covered)):
        if windows.covered[stretch]:
            if not count or stretch * _GRAIN > windows.end[count - 1] + (end - begin) // 2:
                if count == MAX_WINDOWS:
                    return 0
                windows.begin[count] = stretch * _GRAIN
                count += 1
            windows.end[count - 1] = min((stretch + 1) * _GRAIN, len(draft.order))
    for window in range(count):
        total += windows.end[window] - windows.begin[window]
        for stretch in range(windows.begin[window] // _GRAIN, (windows.end[window] + _GRAIN - 1) // _GRAIN):
            windows.covered[stretch] = True
    return 0 if whole_groups and 3 * total > 2 * len(draft.order) else count


@routine
def mark_movable(tables: Tables, reads: CrossGroupReads, draft: Draft, windows: Windows) -> None:
    """A group may change device if its ops, and the ops that they feed, are all in windows."""
    position = draft.ledger.position
    for group in range(len(windows.movable)):
        windows.movable[group] = True
    for op in range(len(position)):
        if not windows.covered[position[op] // _GRAIN]:
            windows.movable[tables.group_of[op]] = False
            for slot in range(reads.in_start[op], reads.in_start[op + 1]):
                windows.movable[tables.group_of[reads.producer[reads.incoming[slot]]]] = False


@routine
def record_entries(tables: Tables, draft: Draft, base: WalkTimes, windows: Windows, count: int) -> None:
    device_free, link_free = windows.device_free[MAX_WINDOWS], windows.link_free[MAX_WINDOWS]
    clear(device_free)
    clear(link_free)
    for window in range(count):
        for here in range(windows.begin[window - 1] if window else 0, windows.begin[window]):
            op = draft.order[here]
            device_free[draft.device[op]] = base.finish[op]
            if tables.host.threads:
                device_free[tables.host.thread_of[draft.device[op]]] = base.issued[op]
            for slot in range(tables.input_start[op], tables.input_start[op] + base.received[op]):
                if tables.size[base.inbox[slot]] > 0:
                    source = draft.device[tables.producer[base.inbox[slot]]]
                    link_free[tables.link_of[source, draft.device[op]]] = base.arrives[slot]
        copy_into(windows.device_free[window], device_free)
        copy_into(windows.link_free[window], link_free)


@step
def _extend_tails(tables: Tables, draft: Draft, base: WalkTimes, windows: Windows, op: int) -> None:
    """The timing rule with time running backwards: the op, its transfers from last to first, its issuing."""
    device_tail, link_tail = windows.device_tail[MAX_WINDOWS], windows.link_tail[MAX_WINDOWS]
    device, first = draft.device[op], np.int64(tables.input_start[op])
    copies = 0
    compute(tables, device_tail, op, device, windows.tail[op])
    windows.through[op] = base.start[op] + device_tail[device]
    for slot in range(first + base.received[op] - 1, first - 1, -1):
        producer, size = tables.producer[base.inbox[slot]], tables.size[base.inbox[slot]]
        source, tail = draft.device[producer], device_tail[device]
        tail = send(tables, link_tail, source, device, size, tail)
        windows.tail[producer], copies = later(windows.tail[producer], tail), copies + (size > 0)
    if tables.host.threads:
        issue(tables.host, device_tail, op, device, copies, device_tail[device])


@routine
def record_exits(tables: Tables, draft: Draft, base: WalkTimes, windows: Windows, count: int) -> None:
    clear(windows.device_tail[MAX_WINDOWS])
    clear(windows.link_tail[MAX_WINDOWS])
    clear(windows.tail)
    walked = np.int64(len(draft.order))
    for window in range(count - 1, -1, -1):
        while walked > windows.end[window]:
            walked -= 1
            _extend_tails(tables, draft, base, windows, draft.order[walked])
        copy_into(windows.device_tail[window], windows.device_tail[MAX_WINDOWS])
        copy_into(windows.link_tail[window], windows.link_tail[MAX_WINDOWS])
        floor = 0.0
        for here in range(windows.begin[window]):
            floor = later(floor, base.finish[draft.order[here]] + windows.tail[draft.order[here]])
        for here in range(windows.begin[window], windows.end[window]):
            windows.send_tail[draft.order[here]] = windows.tail[draft.order[here]]
        for link in range(windows.link_free.shape[1]):
            floor = later(floor, windows.link_free[window, link] + windows.link_tail[window, link])
        windows.floor[window] = floor
        while walked > windows.begin[window]:
            walked -= 1
            _extend_tails(tables, draft, base, windows, draft.order[walked])


@step
def resimulate(
    tables: Tables, reads: CrossGroupReads, draft: Draft, base: WalkTimes, windows: Windows, window: int
) -> float:
    """The step time with this window as the draft now has it, and all else as in `base`."""
    if tables.host.threads:  # inlined twice, as in `simulate`
        return float(_walk_window(tables, reads, draft, base, windows, window, True))
    return float(_walk_window(tables, reads, draft, base, windows, window, False))


@step
def _walk_window(
    tables: Tables,
    reads: CrossGroupReads,
    draft: Draft,
    base: WalkTimes,
    windows: Windows,
    window: int,
    has_host: bool,
) -> float:
    device_free, link_free = windows.device_free[MAX_WINDOWS], windows.link_free[window]
    begin, longest, used = windows.begin[window], windows.floor[window], 0
    copy_into(device_free, windows.device_free[window])
    for here in range(begin, windows.end[window]):
        op = draft.order[here]
        device = draft.device[op]
        ready, copies = 0.0, 0
        for slot in range(reads.in_start[op], reads.in_start[op + 1]):
            read = draft.incoming[slot]
            producer = reads.producer[read]
            source = draft.device[producer]
            if source != device and not already_sent(reads, draft, read, device, here):
                produced = (
                    windows.finish[producer]
                    if draft.ledger.position[producer] >= begin
                    else base.finish[producer]
                )
                link = tables.link_of[source, device]
                windows.used_links[used], windows.used_from[used] = link, link_free[link]
                used, copies = used + 1, copies + (reads.size[read] > 0)
                ready = later(ready, send(tables, link_free, source, device, reads.size[read], produced))
                longest = later(longest, link_free[link] + windows.link_tail[window, link])
        if has_host:
            ready = later(ready, issue(tables.host, device_free, op, device, copies, 0.0))
        _, windows.finish[op] = compute(tables, device_free, op, device, ready)
        longest = later(longest, windows.finish[op] + windows.send_tail[op])
    for use in range(used - 1, -1, -1):
        link_free[windows.used_links[use]] = windows.used_from[use]
    for device in range(len(device_free)):
        longest = later(longest, device_free[device] + windows.device_tail[window, device])
    return float(longest)
