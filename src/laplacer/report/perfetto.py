"""A step in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from laplacer.problem.arrays import Floats
from laplacer.report.step import KINDS, TRANSFER, Step, Track

Event = dict[str, Any]
_DEVICES, _LINKS, _MEMORY = 1, 2, 3


def trace(step: Step) -> str:
    titles = {_DEVICES: "devices (simulated)", _LINKS: "links (simulated)", _MEMORY: "memory (simulated)"}
    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": titles[pid]}} for pid in titles
    ]
    for thread, track in enumerate(step.tracks()):
        where = {"pid": _DEVICES if thread < len(step.devices) else _LINKS, "tid": thread + 10}
        events += [{"ph": "M", "name": "thread_name", **where, "args": {"name": track.label}}]
        events += _slices(step, track, where)
    for device, track in step.devices.items():
        times, levels = step.memory(device)
        counter = {"ph": "C", "name": track.label, "pid": _MEMORY}
        events += [
            {**counter, "ts": time / 1e3, "args": {"bytes": round(level)}}
            for time, level in zip(_nanoseconds(times), levels.tolist(), strict=True)
        ]
    about = {"graph": step.plan.graph_name, "cluster": step.plan.cluster_name, "notes": step.caveats}
    # Perfetto would show a \u escape as it is written.
    return json.dumps({"traceEvents": events, "otherData": about}, separators=(",", ":"), ensure_ascii=False)


def _nanoseconds(seconds: Floats) -> list[float]:
    """Perfetto counts whole nanoseconds, and drops a slice that rounding makes overlap the one before."""
    rounded: list[float] = np.round(seconds * 1e9).tolist()
    return rounded


def _slices(step: Step, track: Track, where: Event) -> Iterator[Event]:
    free = 0.0
    columns = (column.tolist() for column in (track.kind, track.op, track.nbytes, track.critical))
    for start, finish, kind, op, nbytes, critical in zip(
        _nanoseconds(track.start), _nanoseconds(track.finish), *columns, strict=True
    ):
        details = {"bytes" if kind >= TRANSFER else "output_bytes": round(nbytes), "critical_path": critical}
        microbatch, op = divmod(op, len(step.names))
        details |= {"module": step.modules[op]} if step.modules[op] else {}
        details |= {"microbatch": microbatch} if step.plan.microbatches > 1 else {}
        start, free = max(start, free), max(finish, free)
        span = {"ts": start / 1e3, "dur": (free - start) / 1e3}
        yield {"ph": "X", "name": step.names[op], "cat": KINDS[kind], **where, **span, "args": details}
