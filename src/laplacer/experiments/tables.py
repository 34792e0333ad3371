"""The tables of an experiment, made from its rows alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from laplacer.experiments import statistics as stats
from laplacer.experiments.comparisons import paired_comparisons, pairings, times_to_reach
from laplacer.experiments.conditions import conditions
from laplacer.experiments.entries import (
    INTERVALS,
    Section,
    case_names,
    convergence_mark,
    convergence_note,
    group_by,
    sentences,
    shown,
)
from laplacer.experiments.markup import Best, Table
from laplacer.experiments.published import beside_the_paper, encoder_pairings
from laplacer.experiments.results import Row
from laplacer.problem.units import format_bytes, format_seconds


def make_tables(rows: Sequence[Row]) -> list[Table]:
    tables: list[Table] = []
    for section, runs in group_by(rows, Section.of).items():
        tables += _of_section(section, runs, [row for row in rows if row.budget == runs[0].budget])
    tables += [_problems(rows), _failures(rows)]
    return [table for table in tables if table.rows]


def _per_case(
    rows: Sequence[Row], value: Callable[[Row], float | None], title: str, note: str, name: str
) -> Table:
    """Methods by problems. `value` is in seconds, and None for a run with no fitting plan."""
    names, runs = case_names(rows), group_by(rows, lambda row: (row.placer, row.case))
    methods, columns = list(dict.fromkeys(row.placer for row in rows)), []
    for case in names:
        entries, complete = {}, {}
        for method in methods:
            own = runs.get((method, case), [])
            failed = sum(bool(row.error) for row in own)
            values = [one for row in own if not row.error and (one := value(row)) is not None]
            estimate = stats.mean(values) if values else None
            gaps = [f"{failed} failed"] * bool(failed)
            gaps += [f"{len(values)}/{len(own) - failed} fit"] * (len(values) < len(own) - failed)
            entries[method] = shown(estimate, 1e3) + (f" ({', '.join(gaps)})" if gaps else "")
            entries[method] += convergence_mark(own)
            if estimate and not gaps:
                complete[method] = estimate.value
        lowest = min(complete.values(), default=0) * (1 + stats.TIE)
        columns.append(
            [Best(text) if complete.get(one, math.inf) <= lowest else text for one, text in entries.items()]
        )
    lines = [list(line) for line in zip(methods, *columns, strict=True)]
    note = sentences(note, any(len(own) > 1 for own in runs.values()) and INTERVALS, convergence_note(rows))
    table = Table(title, note, ["method", *names.values()], lines, name)
    return table.transposed("problem") if len(names) > max(len(methods), 7) else table


def _of_section(section: Section, rows: Sequence[Row], same_budget: Sequence[Row]) -> Iterator[Table]:
    encoders = encoder_pairings(rows)
    pairs = pairings(rows) | encoders
    yield beside_the_paper(encoders, same_budget, section)
    yield from _step_times(section, rows)
    if section.has_episodes:
        title, note = section.heading("Search time in ms"), "Wall time, set-up included."
        yield _per_case(rows, lambda row: row.search_seconds, title, note, section.name("search time"))
    yield paired_comparisons(pairs, section)
    if not section.has_episodes:
        yield times_to_reach(rows, pairs, section)
    yield _episodes(section, rows)


def _step_times(section: Section, rows: Sequence[Row]) -> Iterator[Table]:
    def table(
        runs: Sequence[Row], value: Callable[[Row], float | None], what: str, kind: str, first: str = ""
    ) -> Table:
        note = (
            "Simulated; the mean of the runs that fit. Bold is the lowest among methods whose runs all fit."
        )
        title = f"{section.heading('Step time in ms')}, {what}"
        return _per_case(runs, value, title, sentences(first, note, conditions(runs)), section.name(kind))

    searched = f"{rows[0].cost_model} model"
    yield table(rows, lambda row: row.step_time if row.fits else None, searched, "step time")
    for model in dict.fromkeys(name for row in rows for name in row.other_step_times):
        again = f"The same plans, found under the {searched} and scored again."
        # Merged results may hold methods that were never scored under it, which is not a failure to fit.
        scored = [row for row in rows if model in row.other_step_times or not row.fits]
        yield table(scored, partial(_under, model), f"{model} model", f"step time under {model}", again)
    policies = {row.placer for row in rows if row.policy_step_time is not None}
    if any(row.policy_step_time not in (None, row.step_time) for row in rows):
        own = "Without the one-device plan, other starts and refinement."
        sampled = [row for row in rows if row.placer in policies and row.episodes != 0]  # else it never ran
        yield table(
            sampled, lambda row: row.policy_step_time, "the policy's own best", "policy step time", own
        )


def _under(model: str, row: Row) -> float | None:
    return row.other_step_times.get(model)


def _episodes(section: Section, rows: Sequence[Row]) -> Table:
    played, lines = [row for row in rows if row.episodes is not None], []
    for method, runs in group_by(played, lambda row: row.placer).items():
        counts = [row.episodes or 0 for row in runs]
        figures = sum(counts) / len(counts), min(counts), max(counts)
        lines.append([method + convergence_mark(runs), *(f"{figure:,.0f}" for figure in figures)])
    note = sentences(
        "Per run, over all problems and seeds. An episode is one sampled plan.", convergence_note(played)
    )
    header = ["method", "mean", "fewest", "most"]
    return Table(section.heading("Episodes played"), note, header, lines, section.name("episodes"))


def _problems(rows: Sequence[Row]) -> Table:
    names = case_names(rows)
    columns: dict[str, Callable[[Row], object]] = {
        "ops": lambda row: row.ops,
        "groups": lambda row: row.groups,
        "devices": lambda row: row.devices,
        "memory each": lambda row: row.memory and format_bytes(row.memory),
        "one device, memory aside": lambda row: (
            row.single_device_time and format_seconds(row.single_device_time)
        ),
        "nearest training graph": lambda row: row.nearest_training_graph,
        "similarity": lambda row: row.similarity is not None and f"{row.similarity:.3f}",
    }
    columns = {name: value for name, value in columns.items() if any(map(value, rows))}
    lines = [
        [
            names[case],
            *(
                ", ".join(map(str, dict.fromkeys(filter(None, map(value, runs)))))
                for value in columns.values()
            ),
        ]
        for case, runs in group_by(rows, lambda row: row.case).items()
    ]
    note = "Where there are two numbers of groups, some methods got a coarsened graph and some the full one."
    return Table("The problems", note, ["problem", *columns], lines if columns else [], "problems")


def _failures(rows: Sequence[Row]) -> Table:
    failed = group_by((row for row in rows if row.error), lambda row: (row.placer, row.error))
    lines = [[method, str(len(runs)), error[:300]] for (method, error), runs in failed.items()]
    return Table(
        "Failed runs",
        "They are in no average. Running bench again retries them.",
        ["method", "runs", "error"],
        lines,
    )
