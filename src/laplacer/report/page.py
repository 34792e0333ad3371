"""report.html: text and tables are written here, and `page.js` draws the charts from embedded data."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from laplacer.problem import strategy_summary
from laplacer.problem.arrays import Floats
from laplacer.problem.generation_summary import generation_lines
from laplacer.problem.plan_summary import describe_bound
from laplacer.problem.precision_summary import precision_lines
from laplacer.problem.units import format_bytes, format_seconds
from laplacer.report.bottleneck import bottleneck
from laplacer.report.modules import module_rows
from laplacer.report.placed_step import PlacedStep
from laplacer.report.plots import search_curve
from laplacer.report.step import CRITICAL_COLOR, DEVICE_COLORS, KIND_COLORS, KINDS, Step, Track

_MOST_LINKS, _MOST_MEMORY_CHARTS = 24, 16
_TICKS = 10**9  # times are written as whole parts of the step, which keeps the page small


def page(step: Step, drawn: Step) -> str:
    """The figures are those of `step`, and the charts those of `drawn`."""
    plan, folder = step.plan, files("laplacer.report")
    keys = [*zip(KINDS, KIND_COLORS, strict=True), ("critical path", CRITICAL_COLOR)]
    shown = {KINDS[kind] for track in drawn.tracks() for kind in np.unique(track.kind)}
    shown |= set() if plan.strategy else {"critical path"}
    data = json.dumps(_data(drawn), separators=(",", ":")).replace("<", "\\u003c")  # no name ends the script
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        title=escape(f"{step.graph_name} on {step.cluster.name}"),
        bottleneck=escape(bottleneck(step)),
        figures="".join(
            f"<div><dt>{name}</dt><dd>{escape(value)}</dd></div>" for name, value in _figures(step)
        ),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in _notes(step, drawn)),
        legend="".join(f"<span>{_swatch(color)}{name}</span>" for name, color in keys if name in shown),
        devices=_text_table(strategy_summary.device_rows(plan)) if plan.strategy else _devices(step),
        last_section=_modules(step) if isinstance(step, PlacedStep) else _alternatives(step),
        search=escape(f"{plan.placer} ({plan.evaluations:,} evaluations in {plan.search_seconds:.1f} s)"),
        style=(folder / "page.css").read_text("utf-8"),
        script=(folder / "page.js").read_text("utf-8"),
        data=data,
    )


def _figures(step: Step) -> Iterable[tuple[str, str]]:
    plan = step.plan
    if plan.strategy:
        yield from strategy_summary.figures(plan)
        return
    yield "step time (simulated)", format_seconds(plan.step_time)
    yield "lower bound", describe_bound(plan)
    if plan.single_device_time:
        yield "one device, if it fitted", format_seconds(plan.single_device_time)
    yield "ops", f"{len(step.names):,}"
    if plan.microbatches > 1:
        yield "micro-batches", str(plan.microbatches)


def _notes(step: Step, drawn: Step) -> Iterable[str]:
    yield from drawn.caveats
    if step.plan.strategy:
        yield from precision_lines(step.plan.graph_info, step.plan.device_kinds)
        yield from strategy_summary.notes(step.plan)
    yield from generation_lines(step.plan)
    if len(step.links) > _MOST_LINKS:
        rest = " The trace has them all." * (len(drawn.links) == len(step.links))
        yield f"The {_MOST_LINKS} busiest of {len(step.links):,} links are drawn.{rest}"
    if len(step.devices) > _MOST_MEMORY_CHARTS:
        yield f"Memory is drawn for the {_MOST_MEMORY_CHARTS} fullest devices."
    peaks = zip(step.plan.timeline_peak_memory, step.cluster.memory, strict=False)
    if over := [str(device) for device, (peak, limit) in enumerate(peaks) if peak > limit]:
        yield (
            f"Copies that start as early as simulated would overfill device {', '.join(over)}. "
            "laplacer.apply holds them back to fit, which may cost time."
        )


def _color(device: int) -> str:
    return DEVICE_COLORS[device % len(DEVICE_COLORS)]


def _swatch(color: str) -> str:
    return f'<i style="background:{color}"></i>'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table's head and body. The cells must be escaped already."""
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<thead><tr>{''.join(f'<th>{name}</th>' for name in header)}</tr></thead><tbody>{body}</tbody>"


def _text_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([escape(cell) for cell in row] for row in rows)
    return _table(header, body)


def _alternatives(step: Step) -> str:
    table = _text_table(strategy_summary.alternative_rows(step.plan))
    return f'<h2>Other strategies</h2>\n<table id="alternatives">{table}</table>' * bool(
        step.plan.alternatives
    )


def _devices(step: Step) -> str:
    rows = [
        (
            _swatch(_color(device)) + escape(track.label),
            f"{len(track.op) // step.plan.microbatches:,}",
            f"{track.busy / (step.seconds or 1):.0%}",
            format_bytes(step.plan.peak_memory[device]),
            format_bytes(step.cluster.memory[device]),
        )
        for device, track in step.devices.items()
    ]
    return _table(("device", "ops", "busy", "peak memory", "limit"), rows)


def _modules(step: PlacedStep) -> str:
    def bar(shares: Floats) -> str:
        parts = (
            f'<b style="flex:{shares[d]:.4f};background:{_color(d)}" '
            f'title="device {d}: {shares[d]:.0%}">{d}</b>'
            for d in np.flatnonzero(shares).tolist()
        )
        return f'<div class="bar">{"".join(parts)}</div>'

    rows = [
        (escape(row.label), format_seconds(row.seconds), format_bytes(row.state_bytes), bar(row.shares))
        for row in module_rows(step)
    ]
    table = _table(("module", "time", "state", "devices, by share of its time"), rows)
    return f'<h2>Which modules went where</h2>\n<table id="modules">{table}</table>'


def _data(step: Step) -> dict[str, Any]:
    def ticks(seconds: Floats) -> Any:
        return np.round(seconds / (step.seconds or 1) * _TICKS).astype(np.int64).tolist()

    def spans(track: Track) -> dict[str, Any]:
        columns = {"kind": track.kind, "op": track.op, "bytes": track.nbytes, "critical": track.critical}
        whole = {name: np.asarray(column, np.int64).tolist() for name, column in columns.items()}
        return {"label": track.label, "start": ticks(track.start), "finish": ticks(track.finish), **whole}

    def memory(device: int) -> dict[str, Any]:
        times, levels = step.memory(device)
        limit, color = step.cluster.memory[device], _color(device)
        used = levels.round().astype(np.int64).tolist()
        return {
            "label": f"memory of {device}",
            "time": ticks(times),
            "bytes": used,
            "limit": limit,
            "color": color,
        }

    return {
        "ticks": _TICKS,
        "seconds": step.seconds,
        "names": step.names,
        "microbatches": step.plan.microbatches,
        "kinds": KINDS,
        "colors": KIND_COLORS,
        "criticalColor": CRITICAL_COLOR,
        "tracks": [spans(track) for track in step.tracks(_MOST_LINKS)],
        "memory": [memory(device) for device in step.fullest(_MOST_MEMORY_CHARTS)],
        "curve": search_curve(step.plan).tolist(),
        "bound": step.plan.lower_bound,
    }
