"""The tables that set one method against another, over runs with the same problem and seed."""

from collections.abc import Callable, Sequence

from laplacer.experiments import statistics as stats
from laplacer.experiments.entries import INTERVALS, NOTHING, case_names, group_by, percent, shown
from laplacer.experiments.markup import Table
from laplacer.experiments.results import Row

# Han, Zeng et al., The Computer Journal 68(2), doi:10.1093/comjnl/bxae102: its abstract's two figures.
_PUBLISHED = ["13.24%", "96.38%"]
_PAPERS_METHOD, _PAPERS_RIVALS = "lpca_gat_unrefined", ("placeto", "graphsage", "pgnn")
Pairings = dict[tuple[str, str], list[stats.Pair]]  # by method and rival


def _baseline(rows: Sequence[Row]) -> str:
    return rows[0].baseline if any(row.placer == rows[0].baseline for row in rows) else rows[0].placer


def pairings(rows: Sequence[Row]) -> Pairings:
    """Each method against the baseline, then against those that it names."""
    runs = group_by(rows, lambda row: row.placer)
    wanted = [(method, _baseline(rows)) for method in runs]
    wanted += [(method, rival) for method, own in runs.items() for rival in own[0].versus]
    pairs = {
        (one, other): stats.pair_up(runs[one], runs.get(other, [])) for one, other in wanted if one != other
    }
    return {names: found for names, found in pairs.items() if found}


def step_entry(pairs: Sequence[stats.Pair]) -> str:
    both = sum(ours.fits and theirs.fits for ours, theirs in pairs)
    return percent(stats.step_reduction(pairs)) + f" (both fit in {both}/{len(pairs)})" * (both < len(pairs))


def _race_entry(
    pairs: Sequence[stats.Pair], race: Callable[[stats.Pair], tuple[float, float]] = stats.race
) -> str:
    reached = stats.reached(pairs)
    saved = percent(stats.reduction(pairs, race)) if reached else NOTHING
    return saved + f" (reached in {reached}/{len(pairs)})" * (reached < len(pairs))


def beside_the_paper(pairs: Pairings, budget: str) -> Table:
    lines = [
        [
            f"{_PAPERS_METHOD} against {rival}",
            step_entry(found),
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
        f"The paper's abstract names neither its rival nor how it counted. {INTERVALS}",
        ["comparison", "step time lower by", "search time lower by", "against its whole search"],
        [["published for LPCA-GAT", *_PUBLISHED, NOTHING], *lines] if lines else [],
    )


def paired_comparisons(pairs: Pairings, budget: str) -> Table:
    lines = []
    for (method, rival), found in pairs.items():
        record, problems = stats.record(found), len({ours.case for ours, _ in found})
        score, p_value = "/".join(map(str, record)), f"{record.p_value:.2g}"
        lines.append([method, rival, str(problems), step_entry(found), score, p_value, _race_entry(found)])
    return Table(
        f"Paired comparisons at {budget}",
        "Runs are paired by problem and seed. Percentages are means over problems; negative is a loss. "
        "A run with no fitting plan loses its pair, and is left out of the step time. p is the sign test's. "
        "The last column compares the times at which each first had the rival's final step time; a run that "
        f"never did is charged the whole search. {INTERVALS}",
        ["method", "rival", "problems", "step time lower by", "win/tie/loss", "p", "time to reach lower by"],
        lines,
    )


def times_to_reach(rows: Sequence[Row], pairs: Pairings, budget: str) -> Table:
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
            entries.append(shown(stats.mean(hits) if hits else None, 1e3) + missed)
        lines.append([method, *entries])
    table = Table(
        f"Search time in ms to reach {baseline}'s final step time at {budget}",
        f"Wall time, set-up included; the mean of the runs that got there. {INTERVALS}",
        ["method", *names.values()],
        lines,
    )
    return table.transposed("problem") if len(names) > max(len(lines), 7) and lines else table
