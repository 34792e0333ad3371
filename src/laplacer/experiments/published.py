"""The table beside LPCA-GAT's published figures.

The paper's claim is about the encoder, so a comparison stands here only if nothing else differs inside
Placeto's loop. That is read from the runs' settings, since a label can say anything.
"""

from collections.abc import Sequence
from typing import Any

from laplacer.experiments import statistics as stats
from laplacer.experiments.comparisons import (
    Pairings,
    ended_early,
    marked_names,
    paired_notes,
    search_entry,
    step_entry,
    time_to_reach_entry,
)
from laplacer.experiments.conditions import conditions
from laplacer.experiments.entries import NOTHING, Section, group_by, listed, sentences
from laplacer.experiments.markup import Table
from laplacer.experiments.results import Row

# Han, Zeng et al., The Computer Journal 68(2), doi:10.1093/comjnl/bxae102: its abstract's two figures.
_PUBLISHED = ["13.24%", "96.38%"]
_OURS, _RIVALS = "lpca_gat", ("placeto", "graphsage", "pgnn")
_DEFAULT_ENCODERS = {"Placeto": "placeto", "PlacetoGraphSAGE": "graphsage", "PlacetoPGNN": "pgnn"}


def _placer_class(row: Row) -> str:
    """The name of the placer's class, or an empty string if it is not laplacer's."""
    target = str(row.settings.get("_target_"))
    return target.rpartition(".")[2] if target.startswith("laplacer.placers.") else ""


def _encoder(row: Row) -> object:
    """The run's encoder, or None unless it learns in Placeto's loop and keeps the order of ops."""
    default = _DEFAULT_ENCODERS.get(_placer_class(row))
    if default is None or not row.settings.get("learn") or row.settings.get("reorder"):
        return None
    return row.settings.get("encoder", default)


def _all_else(row: Row) -> tuple[Any, ...]:
    settings = {k: value for k, value in row.settings.items() if k not in ("_target_", "encoder", "reorder")}
    return settings, row.groups, row.threads, row.cost_model


def encoder_pairings(rows: Sequence[Row]) -> Pairings:
    """LPCA-GAT's encoder against each rival's, where all else is equal in every pair of runs."""
    ours = group_by((row for row in rows if _encoder(row) == _OURS), lambda row: row.placer)
    rivals = group_by((row for row in rows if _encoder(row) in _RIVALS), lambda row: row.placer)
    pairs = {(one, other): stats.pair_up(ours[one], rivals[other]) for one in ours for other in rivals}
    return {
        names: found
        for names, found in pairs.items()
        if found and all(_all_else(one) == _all_else(other) for one, other in found)
    }


def _against_random(pairs: Sequence[stats.Pair], same_budget: Sequence[Row]) -> list[list[stats.Pair]]:
    """The rival's runs, paired with those of each random search that keeps the order too."""
    randoms = group_by(
        (
            row
            for row in same_budget
            if _placer_class(row) == "RandomSearch" and not row.settings.get("reorder")
        ),
        lambda row: row.placer,
    )
    rival = [theirs for _, theirs in pairs]
    return [found for runs in randoms.values() if (found := stats.pair_up(rival, runs))]


def _is_better(pairs: Sequence[stats.Pair]) -> bool:
    record, saved = stats.win_tie_loss(pairs), stats.step_reduction(pairs)
    return record.wins > record.losses and (saved is None or saved.value > 0)


def _objections(pairs: Sequence[stats.Pair], same_budget: Sequence[Row]) -> list[str]:
    """Why a figure would say nothing about the encoders."""
    reasons = []
    if not all(map(_is_better, _against_random(pairs, same_budget))):
        reasons.append(f"{pairs[0][1].placer} is not better than random search")
    sides = zip(*pairs, strict=True)
    if late := [runs[0].placer for runs in sides if 2 * stats.unconverged(runs) > len(runs)]:
        reasons.append(f"most runs of {listed(late)} did not converge")
    return reasons


def beside_the_paper(pairings: Pairings, same_budget: Sequence[Row], section: Section) -> Table:
    """`same_budget` has the runs of every section with this budget, among which random search is sought."""
    header = ["comparison", "step time lower by", "search time lower by"]
    header += ["runs that ended early" if section.has_episodes else "against its whole search"]
    lines, unchecked = [], []
    for names, pairs in pairings.items():
        if reasons := _objections(pairs, same_budget):
            figures = [f"no figure: {', and '.join(reasons)}", NOTHING, NOTHING]
        elif section.has_episodes:
            figures = [step_entry(pairs), search_entry(pairs), ended_early(pairs)]
        else:
            figures = [
                step_entry(pairs),
                time_to_reach_entry(pairs),
                time_to_reach_entry(pairs, stats.times_against_whole_search),
            ]
        lines.append([" against ".join(marked_names(names, pairs)), *figures])
        unchecked += [names[1]] * (not _against_random(pairs, same_budget))
    timing = (
        "Search time is the wall time of the same number of episodes."
        if section.has_episodes
        else "Search time is the time to reach the rival's final step time: against when the rival first had "
        "it, and against the rival's whole search."
    )
    note = sentences(
        "Only the encoder differs, inside Placeto's loop. Step times are simulated, and percentages are "
        f"means over problems. {timing} The paper's abstract names neither its rival nor how it counted.",
        unchecked
        and f"No random search ran at this budget to check {listed(dict.fromkeys(unchecked))} against.",
        conditions([row for pairs in pairings.values() for pair in pairs for row in pair]),
        paired_notes(pairings),
    )
    lines = [["published for LPCA-GAT", *_PUBLISHED, NOTHING], *lines] if lines else []
    return Table(
        section.heading("Beside the published figures"), note, header, lines, section.name("published")
    )
