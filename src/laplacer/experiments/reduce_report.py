"""The files of experiment `reduce`: its results.csv, and the tables that are made from it."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from pydantic import create_model

from laplacer.errors import LaplacerError, suggest
from laplacer.experiments.csv_files import read_records, write_csv
from laplacer.experiments.markup import Table
from laplacer.experiments.origin import Origin, origin_of
from laplacer.experiments.outputs import write_tables
from laplacer.experiments.reduce_trees import METHODS, ReduceExperiment, Result
from laplacer.problem.files import located, read_text, validate
from laplacer.problem.units import format_bytes, format_seconds

PAPER = {"k-nomial": "46%, on small and medium messages", "hierarchical binomial": "30%"}


def write_reduce_results(results: list[Result], path: Path, command: str = "", source: str = "") -> None:
    lines = [result._asdict() | {"command": command, "source": source} for result in results]
    write_csv(path, lines, (*Result._fields, "command", "source"))


def is_reduce_results(path: Path) -> bool:
    return "simulated_seconds" in read_text(path).lstrip().partition("\n")[0].casefold()


def read_reduce_results(path: Path) -> list[Result]:
    columns: dict[str, Any] = {
        name: (kind, None if name == "segment_bytes" else ...)
        for name, kind in get_type_hints(Result, include_extras=True).items()
    }
    model, results = create_model("Result", **columns), []
    for line, values in read_records(path, Result._fields):
        with located(f"{path}: line {line}"):
            results.append(Result(**dict(validate(model, values))))
            if (method := results[-1].method) not in METHODS:
                raise LaplacerError(f"there is no method {method!r}. {suggest(method, METHODS)}")
    counts, sizes = Counter(result[:4] for result in results), {result.nbytes for result in results}
    if len({result[:5] for result in results}) < len(results) or set(counts.values()) != {len(sizes)}:
        raise LaplacerError(
            f"{path}: some runs are missing or repeated. If it was cut short, delete it and rerun bench."
        )
    return results


def read_reduce_origin(path: Path) -> Origin:
    _, values = read_records(path, Result._fields)[0]
    return origin_of(values.get("command", ""), values.get("source", ""))


def write_reduce_report(
    experiment: ReduceExperiment | None, results: list[Result], folder: Path, origin: Origin | None = None
) -> list[Table]:
    """Write the tables. Without the experiment, they do not describe its machine."""
    tables = make_tables(experiment, results)
    write_tables(folder, "reduce", experiment.about if experiment else "", tables, origin=origin)
    return tables


def make_tables(experiment: ReduceExperiment | None, results: list[Result]) -> list[Table]:
    sizes = sorted({result.nbytes for result in results})
    by_method = {method: sorted(r for r in results if r.method == method) for method in METHODS}
    tables = [_summary(experiment, by_method)]
    for method, own in by_method.items():
        rows = [
            [mapping, format_seconds(overhead), str(ranks), *map(_entry, line)]
            for (overhead, mapping, ranks), line in groupby(own, key=lambda result: result[1:4])
        ]
        title = f"Simulated time of the binomial {_collective(experiment)}"
        note = "Rows give the mapping of ranks to hosts and the overhead per message."
        if method != "binomial":
            title = f"Simulated gain over the binomial tree: {method}"
            note = "The share of the time saved." + " The best radix is in brackets." * ("k-nomial" in method)
        header = ["mapping", "overhead", "ranks", *map(format_bytes, sizes)]
        tables.append(Table(title, note, header, rows, method))
    return tables


def _collective(experiment: ReduceExperiment | None) -> str:
    return experiment.collective if experiment else "tree"


def _entry(result: Result) -> str:
    if result.method == "binomial":
        return format_seconds(result.simulated_seconds)
    return _gain(result.gain) + f" ({result.radix})" * ("k-nomial" in result.method)


def _gain(gain: float) -> str:
    return f"{1 - gain:.1f}x the time" if gain < -1 else f"{gain:z.0%}"


def _summary(experiment: ReduceExperiment | None, by_method: dict[str, list[Result]]) -> Table:
    rows = []
    for method, own in list(by_method.items())[1:]:
        for (overhead, mapping), cells in groupby(own, key=lambda result: result[1:3]):
            gains = np.percentile([cell.gain for cell in cells], [0, 50, 100])
            rows.append(
                [method, mapping, format_seconds(overhead), *map(_gain, gains), PAPER.get(method, "-")]
            )
    note = (
        f"Over all sizes and rank counts. {_machine(experiment) if experiment else ''}"
        "The paper (Zhao et al. 2020) ran on another machine, so its figures are no target for these."
    )
    header = ["method", "mapping", "overhead", "least", "median", "most", "the paper reports"]
    return Table(f"Simulated gain over the binomial {_collective(experiment)}", note, header, rows, "summary")


def _machine(experiment: ReduceExperiment) -> str:
    link, network = (
        ", ".join(f"{k} {v}" for k, v in one.items()) for one in (experiment.link, experiment.network)
    )
    return (
        f"{experiment.ranks_per_host} {experiment.device} devices to a host. "
        f"Within a host: {link}. Between hosts: {network}. {experiment.source} "
    )
