"""The tables of an experiment, made from its rows alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from laplacer.experiments import statistics as stats
from laplacer.experiments.markup import Best, Table
from laplacer.experiments.results import Row
from laplacer.problem.units import format_bytes, format_seconds

Key = TypeVar("Key")
_NOTHING = "-"
_INTERVALS = "In brackets, 95% bootstrap intervals over seeds."
# Han, Zeng et al., The Computer Journal 68(2), doi:10.1093/comjnl/bxae102: its abstract's two figures.
_PUBLISHED = ["13.24%", "96.38%"]
_PAPERS_METHOD, _PAPERS_RIVALS = "lpca_gat_unrefined", ("placeto", "graphsage", "pgnn")


def group_by(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def case_names(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    one_cluster = len({row.cluster for row in rows}) == 1
    return {row.case: row.graph if one_cluster else f"{row.graph} on {row.cluster}" for row in rows}


def make_tables(rows: Sequence[Row]) -> list[Table]:
    tables: list[Table] = []
    for budget, runs in group_by(rows, lambda row: row.budget or "the given budget").items():
        tables += _search_times(runs, budget) if runs[0].budget_episodes else _equal_budget(runs, budget)
    tables += [_problems(rows), _failures(rows)]
    return [table for table in tables if table.rows]


def _shown(estimate: stats.Estimate | None, scale: float, unit: str = "") -> str:
    if estimate is None:
        return _NOTHING
    value = estimate.value * scale
    digits = 2 if unit else max(0, 3 - math.floor(math.log10(value))) if value > 0 else 0
    text = f"{value:z.{digits}f}{unit}"
    low, high = (f"{end * scale:z.{digits}f}" for end in estimate.interval or (0, 0))
    return text if low == high else f"{text} [{low}, {high}]"


_percent = partial(_shown, scale=100, unit="%")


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
            entries[method] = _shown(estimate, 1e3) + (f" ({', '.join(gaps)})" if gaps else "")
            if estimate and not gaps:
                complete[method] = estimate.value
        lowest = min(complete.values(), default=0) * (1 + stats.TIE)
        columns.append(
            [Best(text) if complete.get(one, math.inf) <= lowest else text for one, text in entries.items()]
        )
    lines = [list(line) for line in zip(methods, *columns, strict=True)]
    table = Table(title, f"{note} {_INTERVALS}", ["method", *names.values()], lines)
    return table.transposed("problem") if len(names) > max(len(methods), 7) else table


def _equal_budget(rows: Sequence[Row], budget: str) -> Iterator[Table]:
    note = "Simulated; the mean of the runs that fit. Bold is the lowest among methods whose runs all fit."
    title = f"Step time in ms at {budget}"
    pairs = _pairings(rows)
    yield _beside_the_paper(pairs, budget)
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
    yield _comparisons(pairs, budget)
    yield _races(rows, pairs, budget)


def _under(model: str, row: Row) -> float | None:
    return row.other_step_times.get(model)


def _baseline(rows: Sequence[Row]) -> str:
    return rows[0].baseline if any(row.placer == rows[0].baseline for row in rows) else rows[0].placer


def _pairings(rows: Sequence[Row]) -> dict[tuple[str, str], list[stats.Pair]]:
    """Each method against the baseline, then against those that it names."""
    runs = group_by(rows, lambda row: row.placer)
    wanted = [(method, _baseline(rows)) for method in runs]
    wanted += [(method, rival) for method, own in runs.items() for rival in own[0].versus]
    pairs = {
        (one, other): stats.pair_up(runs[one], runs.get(other, [])) for one, other in wanted if one != other
    }
    return {names: found for names, found in pairs.items() if found}


def _step_entry(pairs: Sequence[stats.Pair]) -> str:
    both = sum(ours.fits and theirs.fits for ours, theirs in pairs)
    return _percent(stats.step_reduction(pairs)) + f" (both fit in {both}/{len(pairs)})" * (both < len(pairs))


def _race_entry(
    pairs: Sequence[stats.Pair], race: Callable[[stats.Pair], tuple[float, float]] = stats.race
) -> str:
    reached = stats.reached(pairs)
    saved = _percent(stats.reduction(pairs, race)) if reached else _NOTHING
    return saved + f" (reached in {reached}/{len(pairs)})" * (reached < len(pairs))


def _beside_the_paper(pairs: dict[tuple[str, str], list[stats.Pair]], budget: str) -> Table:
    lines = [
        [
            f"{_PAPERS_METHOD} against {rival}",
            _step_entry(found),
            _race_entry(found),
            _race_entry(found, stats.race_against_whole_search),
        ]
        for rival in _PAPERS_RIVALS
        if (found := pairs.get((_PAPERS_METHOD, rival)))
    ]
    return Table(
        f"Beside the published figures, at {budget}",
        "Ours are simulated, averaged over problems, and count the search time to reach the rival's final "
        "step time: against when the rival first had it, and against the rival's whole search. "
        f"The paper's abstract names neither its rival nor how it counted. {_INTERVALS}",
        ["comparison", "step time lower by", "search time lower by", "against its whole search"],
        [["published for LPCA-GAT", *_PUBLISHED, _NOTHING], *lines] if lines else [],
    )


def _comparisons(pairs: dict[tuple[str, str], list[stats.Pair]], budget: str) -> Table:
    lines = []
    for (method, rival), found in pairs.items():
        record, problems = stats.record(found), len({ours.case for ours, _ in found})
        score, p_value = "/".join(map(str, record)), f"{record.p_value:.2g}"
        lines.append([method, rival, str(problems), _step_entry(found), score, p_value, _race_entry(found)])
    return Table(
        f"Paired comparisons at {budget}",
        "Runs are paired by problem and seed. Percentages are means over problems; negative is a loss. "
        "A run with no fitting plan loses its pair, and is left out of the step time. p is the sign test's. "
        "The last column compares the times at which each first had the rival's final step time; a run that "
        f"never did is charged the whole search. {_INTERVALS}",
        ["method", "rival", "problems", "step time lower by", "win/tie/loss", "p", "time to reach lower by"],
        lines,
    )


def _races(rows: Sequence[Row], pairs: dict[tuple[str, str], list[stats.Pair]], budget: str) -> Table:
    names, baseline = case_names(rows), _baseline(rows)
    own = [row for row in rows if row.placer == baseline]
    against = {method: found for (method, rival), found in pairs.items() if rival == baseline}
    lines = []
    for method, found in ({baseline: stats.pair_up(own, own)} | against if against else {}).items():
        entries = []
        for case in names:
            times = [
                stats.time_to_reach(ours, stats.quality(rival)) for ours, rival in found if ours.case == case
            ]
            hits = [time for time in times if time is not None]
            missed = f" ({len(hits)}/{len(times)} did)" * (len(hits) < len(times))
            entries.append(_shown(stats.mean(hits) if hits else None, 1e3) + missed)
        lines.append([method, *entries])
    table = Table(
        f"Search time in ms to reach {baseline}'s final step time at {budget}",
        f"Wall time, set-up included; the mean of the runs that got there. {_INTERVALS}",
        ["method", *names.values()],
        lines,
    )
    return table.transposed("problem") if len(names) > max(len(lines), 7) and lines else table


def _search_times(rows: Sequence[Row], budget: str) -> Iterator[Table]:
    note = "Wall time, set-up included. An episode is one sampled plan."
    yield _per_case(rows, lambda row: row.search_seconds, f"Search time in ms at {budget}", note)
    lines = []
    for (method, rival), found in _pairings(rows).items():
        saved = stats.reduction(found, lambda pair: (pair[0].search_seconds, pair[1].search_seconds))
        short = sum((row.episodes or 0) < (row.budget_episodes or 0) for pair in found for row in pair)
        lines.append([method, rival, _percent(saved), _step_entry(found), f"{short}/{2 * len(found)}"])
    yield Table(
        f"Paired comparisons at {budget}",
        f"A run ends early at the budget's cap in seconds, or when it meets the lower bound. {_INTERVALS}",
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
