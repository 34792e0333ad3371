"""The tables that set one method against another, over runs with the same problem and seed."""

from collections.abc import Callable, Sequence

from laplacer.experiments import statistics as stats
from laplacer.experiments.entries import (
    INTERVALS,
    NOTHING,
    Section,
    case_names,
    convergence_mark,
    convergence_note,
    group_by,
    listed,
    percent,
    sentences,
    shown,
)
from laplacer.experiments.markup import Table
from laplacer.experiments.results import Row

_ENOUGH_PROBLEMS = 10  # a percentile interval over fewer covers clearly less than it claims
Pairings = dict[tuple[str, str], list[stats.Pair]]  # by method and rival


def _baseline(rows: Sequence[Row]) -> str:
    return rows[0].baseline if any(row.placer == rows[0].baseline for row in rows) else rows[0].placer


def pairings(rows: Sequence[Row]) -> Pairings:
    """The paired runs of each method with the baseline, and then with the methods in its `versus`."""
    runs = group_by(rows, lambda row: row.placer)
    wanted = [(method, [_baseline(rows)]) for method in runs]
    for method, own in runs.items():
        wanted += [(method, [rival] if isinstance(rival, str) else rival) for rival in own[0].versus]
    pairs = {}
    for method, names in wanted:
        found = {name: stats.pair_up(runs[method], runs.get(name, [])) for name in names if name != method}
        if found := {name: own for name, own in found.items() if own}:
            pairs[method, _rival_name(list(found))] = _against_the_better(list(found.values()))
    return pairs


def _rival_name(names: Sequence[str]) -> str:
    return (
        names[0] if len(names) == 1 else f"the {'better' if len(names) == 2 else 'best'} of {listed(names)}"
    )


def _against_the_better(rivals: Sequence[Sequence[stats.Pair]]) -> list[stats.Pair]:
    """The pairs with the best rival on each problem.

    The rival is not chosen for each seed, since that would credit the rivals with their luck.
    """
    choices: dict[tuple[str, str], list[list[stats.Pair]]] = {}
    for own in (own for pairs in rivals for own in stats.by_problem(pairs)):
        choices.setdefault(own[0][0].case, []).append(own)
    return [
        pair
        for options in choices.values()
        for pair in min(options, key=lambda own: stats.rank_key([theirs for _, theirs in own]))
    ]


def _saving(saved: stats.Estimate | None, pairs: Sequence[stats.Pair], remark: str = "") -> str:
    """A saving as text, with remarks. It says if there is one problem, as its interval is then over seeds."""
    text = percent(saved)
    remarks = ["one problem"] * (text.endswith("]") and len(stats.by_problem(pairs)) == 1)
    remarks += [remark] * bool(remark)
    return text + f" ({'; '.join(remarks)})" * bool(remarks)


def step_entry(pairs: Sequence[stats.Pair]) -> str:
    both = [(ours, theirs) for ours, theirs in pairs if ours.fits and theirs.fits]
    remark = f"both fit in {len(both)}/{len(pairs)} runs" * (len(both) < len(pairs))
    return _saving(stats.step_reduction(both), both, remark)


def time_to_reach_entry(
    pairs: Sequence[stats.Pair], times_of: Callable[[stats.Pair], tuple[float, float]] = stats.times_to_match
) -> str:
    if not any(theirs.fits for _, theirs in pairs):  # a saving would only measure the budget's length
        return f"{NOTHING} (the rival never fit)"
    reached = stats.reached(pairs)
    remark = f"reached in {reached}/{len(pairs)} runs" * (reached < len(pairs))
    return _saving(stats.reduction(pairs, times_of) if reached else None, pairs, remark)


def search_entry(pairs: Sequence[stats.Pair]) -> str:
    return _saving(
        stats.reduction(pairs, lambda pair: (pair[0].search_seconds, pair[1].search_seconds)), pairs
    )


def ended_early(pairs: Sequence[stats.Pair]) -> str:
    short = sum((row.episodes or 0) < (row.budget_episodes or 0) for pair in pairs for row in pair)
    return f"{short}/{2 * len(pairs)}"


def marked_names(names: tuple[str, str], pairs: Sequence[stats.Pair]) -> list[str]:
    return [name + convergence_mark(runs) for name, runs in zip(names, zip(*pairs, strict=True), strict=True)]


def paired_notes(pairs: Pairings) -> str:
    """What the intervals and marks of a table of paired comparisons mean."""
    runs = [row for found in pairs.values() for pair in found for row in pair]
    cases, has_seeds = {row.case for row in runs}, len({row.seed for row in runs}) > 1
    counts = [len(stats.by_problem(found)) for found in pairs.values()]
    if len(cases) > 1:
        intervals = sentences(
            "In brackets, 95% bootstrap intervals that resample the problems"
            + (", and the seeds within each." if has_seeds else ", each run with one seed."),
            min(counts) < _ENOUGH_PROBLEMS
            and f"With fewer than {_ENOUGH_PROBLEMS} problems they are too narrow.",
            has_seeds and min(counts) == 1 and "With one problem they are over its seeds alone.",
            len({graph for graph, _ in cases}) < len(cases)
            and "A graph counts once for each cluster, though these problems are not independent.",
        )
    elif has_seeds:
        intervals = "In brackets, 95% bootstrap intervals over seeds, which say nothing of other problems."
    else:
        intervals = "One problem and one seed give no interval."
    return sentences(intervals, convergence_note(runs))


def paired_comparisons(pairs: Pairings, section: Section) -> Table:
    header = ["method", "rival", "problems", "step time lower by", "win/tie/loss", "p"]
    header += (
        ["search time lower by", "runs that ended early"]
        if section.has_episodes
        else ["time to reach lower by"]
    )
    lines = []
    for names, found in pairs.items():
        record = stats.win_tie_loss(found)
        score = ["/".join(map(str, record)), f"{record.p_value:.2g}"]
        times = (
            [search_entry(found), ended_early(found)]
            if section.has_episodes
            else [time_to_reach_entry(found)]
        )
        lines.append([*marked_names(names, found), str(sum(record)), step_entry(found), *score, *times])
    note = sentences(
        "Runs are paired by problem and seed. Percentages are means over problems; negative is a loss. "
        "Win/tie/loss counts problems: the side with more runs that fit wins, and else the one with the "
        "lower mean over seeds. p is the two-sided sign test's over problems.",
        "A run ends early at the budget's cap in seconds, or when it meets the lower bound."
        if section.has_episodes
        else "The last column compares the times at which each first had the rival's final step time; a run "
        "that never did is charged the whole search.",
        paired_notes(pairs),
    )
    return Table(section.heading("Paired comparisons"), note, header, lines, section.name("paired"))


def times_to_reach(rows: Sequence[Row], pairs: Pairings, section: Section) -> Table:
    names, baseline = case_names(rows), _baseline(rows)
    own = [row for row in rows if row.placer == baseline]
    against = {method: found for (method, rival), found in pairs.items() if rival == baseline}
    lines = []
    for method, found in ({baseline: stats.pair_up(own, own)} | against if against else {}).items():
        entries = []
        for case in names:
            here = [pair for pair in found if pair[0].case == case]
            times = [stats.time_to_reach(ours, stats.quality(rival)) for ours, rival in here]
            hits = [time for time in times if time is not None]
            missed = f" ({len(hits)}/{len(times)} did)" * (len(hits) < len(times))
            mark = convergence_mark([ours for ours, _ in here])
            entries.append(shown(stats.mean(hits) if hits else None, 1e3) + missed + mark)
        lines.append([method, *entries])
    table = Table(
        section.heading(f"Search time in ms to reach {baseline}'s final step time"),
        sentences(
            "Wall time, set-up included; the mean of the runs that got there.",
            INTERVALS,
            convergence_note(rows),
        ),
        ["method", *names.values()],
        lines,
        section.name("time to reach"),
    )
    return table.transposed("problem") if len(names) > max(len(lines), 7) and lines else table
