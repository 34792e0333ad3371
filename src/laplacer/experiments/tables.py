"""The tables of an experiment, made from its rows alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from laplacer.experiments import statistics as stats
from laplacer.experiments.comparisons import (
    beside_the_paper,
    paired_comparisons,
    pairings,
    step_entry,
    times_to_reach,
)
from laplacer.experiments.entries import INTERVALS, case_names, group_by, percent, shown
from laplacer.experiments.markup import Best, Table
from laplacer.experiments.results import Row
from laplacer.problem.units import format_bytes, format_seconds


def make_tables(rows: Sequence[Row]) -> list[Table]:
    tables: list[Table] = []
    for budget, runs in group_by(rows, lambda row: row.budget or "the given budget").items():
        tables += _search_times(runs, budget) if runs[0].budget_episodes else _equal_budget(runs, budget)
    tables += [_problems(rows), _failures(rows)]
    return [table for table in tables if table.rows]


def _per_case(rows: Sequence[Row], value: Callable[[Row], float | None], title: str, note: str) -> Table:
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
            if estimate and not gaps:
                complete[method] = estimate.value
        lowest = min(complete.values(), default=0) * (1 + stats.TIE)
        columns.append(
            [Best(text) if complete.get(one, math.inf) <= lowest else text for one, text in entries.items()]
        )
    lines = [list(line) for line in zip(methods, *columns, strict=True)]
    table = Table(title, f"{note} {INTERVALS}", ["method", *names.values()], lines)
    return table.transposed("problem") if len(names) > max(len(methods), 7) else table


def _equal_budget(rows: Sequence[Row], budget: str) -> Iterator[Table]:
    note = "Simulated; the mean of the runs that fit. Bold is the lowest among methods whose runs all fit."
    title = f"Step time in ms at {budget}"
    pairs = pairings(rows)
    yield beside_the_paper(pairs, budget)
    yield _per_case(
        rows, lambda row: row.step_time if row.fits else None, f"{title}, {rows[0].cost_model} model", note
    )
    for model in dict.fromkeys(name for row in rows for name in row.other_step_times):
        again = f"The same plans, found under the {rows[0].cost_model} model and scored again. {note}"
        yield _per_case(rows, partial(_under, model), f"{title}, {model} model", again)
    policies = {row.placer for row in rows if row.policy_step_time is not None}
    if any(row.policy_step_time not in (None, row.step_time) for row in rows):
        own = f"Without the one-device plan, other starts and refinement. {note}"
        sampled = [row for row in rows if row.placer in policies]
        yield _per_case(sampled, lambda row: row.policy_step_time, f"{title}, the policy's own best", own)
    yield paired_comparisons(pairs, budget)
    yield times_to_reach(rows, pairs, budget)


def _under(model: str, row: Row) -> float | None:
    return row.other_step_times.get(model)


def _search_times(rows: Sequence[Row], budget: str) -> Iterator[Table]:
    note = "Wall time, set-up included. An episode is one sampled plan."
    yield _per_case(rows, lambda row: row.search_seconds, f"Search time in ms at {budget}", note)
    lines = []
    for (method, rival), found in pairings(rows).items():
        saved = stats.reduction(found, lambda pair: (pair[0].search_seconds, pair[1].search_seconds))
        short = sum((row.episodes or 0) < (row.budget_episodes or 0) for pair in found for row in pair)
        lines.append([method, rival, percent(saved), step_entry(found), f"{short}/{2 * len(found)}"])
    yield Table(
        f"Paired comparisons at {budget}",
        f"A run ends early at the budget's cap in seconds, or when it meets the lower bound. {INTERVALS}",
        ["method", "rival", "search time lower by", "step time lower by", "runs that ended early"],
        lines,
    )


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
    return Table("The problems", note, ["problem", *columns], lines if columns else [])


def _failures(rows: Sequence[Row]) -> Table:
    failed = group_by((row for row in rows if row.error), lambda row: (row.placer, row.error))
    lines = [[method, str(len(runs)), error[:300]] for (method, error), runs in failed.items()]
    return Table(
        "Failed runs",
        "They are in no average. Running bench again retries them.",
        ["method", "runs", "error"],
        lines,
    )
