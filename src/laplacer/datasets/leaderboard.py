"""Scores from entries, and the files that rank them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from laplacer.datasets.entries import Entry, Result
from laplacer.datasets.problems import Problem, problems_of
from laplacer.experiments.csv_files import write_csv
from laplacer.experiments.markup import LATEX_PACKAGES, Best, Table, to_latex, to_markdown
from laplacer.experiments.statistics import TIE
from laplacer.problem.files import write_atomic

FILES = ("leaderboard.csv", "leaderboard.md", "leaderboard.tex", "scores.csv")
# A run without a plan counts as this many times the best known, and no plan counts as more.
# So leaving a plan out never pays, as it would in a mean over the solved problems.
WORST = 10.0
_HEADER = [
    *("entry", "rank", "over best known", "over bound", "solved", "new bests"),
    *("budget", "seeds", "seconds", "evaluations"),
]
_NOTE = (
    "Geometric means of simulated step time over the best known and over the lower bound; lower is better. "
    f"A run without a valid plan counts as {WORST:g} times the best known, and none counts as more. "
    "New bests are problems on which the best known was beaten. Seconds and evaluations are means per run; "
    "for a folder of plans, they and the budget are as stated by its author."
)
Line = dict[str, Any]  # of a CSV file, by column


def runs_of(entry: Entry) -> Iterator[tuple[Problem, Result]]:
    """Each problem once for each seed, with a missing result where the entry has none."""
    for problem in problems_of(entry.split, entry.dataset_version):
        found = [result for result in entry.results if result.problem == problem.name]
        missing = [Result(problem=problem.name, status="missing")] * (len(entry.seeds) - len(found))
        yield from ((problem, result) for result in (*found, *missing))


def write_leaderboard(entries: Sequence[Entry], folder: Path) -> list[Table]:
    """One table for each version and split, since scores compare only within those."""
    ranked, scores, tables = list[Line](), list[Line](), list[Table]()
    for (version, split), same in groupby(sorted(entries, key=_board_of), _board_of):
        lines = {one.folder_name: (one, list(_score_lines(one))) for one in same}
        board = _ranked([_summary(*pair) for pair in lines.values()])
        ranked += board
        scores += [line for _, own in lines.values() for line in own]
        title = (
            f"PlacementDataset version {version}, {split} split, {len(problems_of(split, version))} problems"
        )
        tables.append(
            Table(
                title, _NOTE, _HEADER, [_table_row(line) for line in board], f"leaderboard-v{version}-{split}"
            )
        )
    write_csv(folder / "leaderboard.csv", ranked)
    write_csv(folder / "scores.csv", scores)
    write_atomic(folder / "leaderboard.md", "\n\n".join(["# Leaderboard", *map(to_markdown, tables)]) + "\n")
    labelled = (to_latex(table, f"tab:{table.name}") for table in tables)
    write_atomic(folder / "leaderboard.tex", "\n\n".join([LATEX_PACKAGES, *labelled]) + "\n")
    return tables


def _board_of(entry: Entry) -> tuple[int, str]:
    return entry.dataset_version, entry.split


def _labels(entry: Entry) -> Line:
    return {
        "entry": entry.name,
        "budget": entry.budget,
        "split": entry.split,
        "version": entry.dataset_version,
    }


def _score_lines(entry: Entry) -> Iterator[Line]:
    for problem, result in runs_of(entry):
        worst = WORST * problem.best_step_time
        counted = min(result.step_time or worst, worst)
        yield (
            _labels(entry)
            | dict(result)
            | {"best_step_time": problem.best_step_time, "lower_bound": problem.lower_bound}
            | {"over_best": counted / problem.best_step_time, "over_bound": counted / problem.lower_bound}
        )
    yield from (_labels(entry) | dict(result) for result in entry.results if not result.problem)


def _summary(entry: Entry, lines: Sequence[Line]) -> Line:
    runs = [line for line in lines if line["problem"]]
    return _labels(entry) | {
        "over_best": geometric_mean(run["over_best"] for run in runs),
        "over_bound": geometric_mean(run["over_bound"] for run in runs),
        "solved": sum(run["status"] == "solved" for run in runs),
        "runs": len(runs),
        "new_bests": len({run["problem"] for run in runs if run["over_best"] < 1 - TIE}),
        "seeds": len(entry.seeds),
        "mean_seconds": _mean(run["search_seconds"] for run in runs),
        "mean_evaluations": _mean(run["evaluations"] for run in runs),
        "source": entry.source,
        "settings": entry.settings if entry.source == "placer" else None,
        "machine": entry.machine,
        "versions": entry.versions,
        "commit": entry.commit,
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _ranked(lines: Sequence[Line]) -> list[Line]:
    """Equal scores share a rank."""
    return [
        {"rank": 1 + sum(other["over_best"] * (1 + TIE) < line["over_best"] for other in lines)} | line
        for line in sorted(lines, key=lambda line: (line["over_best"], line["entry"], line["budget"]))
    ]


def _table_row(line: Line) -> list[str]:
    marked = Best if line["rank"] == 1 else str
    seconds, evaluations = line["mean_seconds"], line["mean_evaluations"]
    return [
        line["entry"],
        str(line["rank"]),
        marked(f"{line['over_best']:.4f}"),
        marked(f"{line['over_bound']:.4f}"),
        f"{line['solved']}/{line['runs']}",
        str(line["new_bests"]),
        line["budget"],
        str(line["seeds"]),
        "" if seconds is None else f"{seconds:,.2f}",
        "" if evaluations is None else f"{evaluations:,.0f}",
    ]
