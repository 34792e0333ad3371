"""Rebuild an experiment's tables and plots from its results.csv, without running anything.

laplacer tables results=out/paper
laplacer tables results=[out/a,out/b] out=out/both
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from laplacer.cli.command import SWEEP_FILE
from laplacer.cli.config_file import CONFIG_FILE
from laplacer.cli.folders import OutputFolder
from laplacer.cli.quoting import path_exists, quoted, split_paths
from laplacer.cli.schema import key
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import Row, read_results, write_report, write_results
from laplacer.experiments.markup import Table, print_tables
from laplacer.experiments.merging import merge
from laplacer.experiments.outputs import REPORT_FILES, TABLE_FILES
from laplacer.experiments.reduce_report import (
    is_reduce_results,
    read_reduce_origin,
    read_reduce_results,
    write_reduce_report,
)
from laplacer.experiments.reduce_trees import ReduceExperiment, is_reduce_experiment
from laplacer.experiments.results import RESULTS_FILE, results_file
from laplacer.problem.files import as_path, located, validate
from laplacer.problem.yaml_files import read_yaml

WriteReport = Callable[[Path], list[Table]]


@dataclass
class Config:
    results: str = key("a results.csv, or the folder that holds it; [a,b] merges several")
    baseline: str | None = key("compare every method with this one, not with the experiment's", None)
    out: str | None = key("the folder for the tables and plots; that of results.csv if not given", None)


def run(config: Config) -> None:
    if (several := _listed_paths(config.results)) is not None:
        _merge([results_file(one) for one in several], config)
        return
    path = results_file(config.results)
    is_reduce = is_reduce_results(path)
    names = TABLE_FILES if is_reduce else REPORT_FILES
    with OutputFolder(config.out or str(path.parent), names) as out:
        write = (_of_reduce_trees if is_reduce else _of_placers)(path, config.baseline)
        print_tables(out.save(write, REPORT_FILES))
    show(f"Wrote tables.md, tables.tex and any plots to {out.path}")


def _listed_paths(results: str) -> list[str] | None:
    """The items of `[a,b]`. A path that exists is never a list, whatever it looks like."""
    if path_exists(results) or not (results.startswith("[") and results.endswith("]")):
        return None
    items = _items(results[1:-1])
    if not items or not all(items):
        raise LaplacerError(f"results = {results} has an empty item. Give folders, as in [out/a,out/b].")
    return items


def _items(text: str) -> list[str]:
    """Quotes keep an item whole, as in Hydra's lists. So does being an existing path."""
    items: list[str] = []
    while text := text.lstrip():
        if in_quotes := re.match(r"""(['"])(.*?)\1\s*(,|$)""", text):
            item, text = in_quotes[2], text[in_quotes.end() :]
        else:
            item = split_paths(text)[0]
            item, text = item if path_exists(item) else item.rstrip(), text[len(item) + 1 :]
        items.append(item)
    return items


def _merge(paths: Sequence[Path], config: Config) -> None:
    if not config.out:
        raise LaplacerError("merged results need a folder of their own. Add out=<folder>.")
    for path in paths:
        if is_reduce_results(path):
            raise LaplacerError(f"{path} holds reduce trees, which cannot be merged. Give it alone.")
    target = as_path(config.out) / RESULTS_FILE
    if target.is_file() and (
        any(target.samefile(path) for path in paths)
        or any(target.with_name(name).exists() for name in (CONFIG_FILE, SWEEP_FILE))
    ):
        raise LaplacerError(
            f"out = {config.out}: merging would replace its {RESULTS_FILE}. Choose a new folder."
        )
    rows = _with_baseline(merge({path: read_results(path) for path in paths}), config.baseline)

    def write(folder: Path) -> list[Table]:
        write_results(rows, folder / RESULTS_FILE)
        return write_report(rows, folder)

    with OutputFolder(config.out, names := (RESULTS_FILE, *REPORT_FILES)) as out:
        print_tables(out.save(write, names))
    show(f"Wrote results.csv, tables.md, tables.tex and any plots to {out.path}")


def _with_baseline(rows: list[Row], baseline: str | None) -> list[Row]:
    if not baseline:
        return rows
    if baseline not in (methods := dict.fromkeys(row.placer for row in rows)):
        raise LaplacerError(f"baseline = {baseline!r} has no run. {suggest(baseline, methods)}")
    return [row.model_copy(update={"baseline": baseline}) for row in rows]


def _of_placers(path: Path, baseline: str | None) -> WriteReport:
    rows = _with_baseline(read_results(path), baseline)
    if baseline and len({row.command for row in rows}) == 1 and rows[0].command.startswith("laplacer bench"):
        override = f"++experiment.baseline={baseline if baseline.isidentifier() else quoted(baseline)}"
        command = f"{rows[0].command} {shlex.quote(override)}"  # so that it still remakes these tables
        rows = [row.model_copy(update={"command": command}) for row in rows]
    return partial(write_report, rows)


def _of_reduce_trees(path: Path, baseline: str | None) -> WriteReport:
    """The machine that was simulated is no part of the rows, so it comes from the config beside them."""
    if baseline:
        raise LaplacerError(f"{path} compares every tree with the binomial one. Leave baseline out.")
    beside, experiment = path.with_name(CONFIG_FILE), None
    config = read_yaml(beside) if beside.is_file() else None
    if isinstance(config, dict) and is_reduce_experiment(config.get("experiment")):
        with located(beside):
            experiment = validate(ReduceExperiment, config["experiment"])
    return partial(
        write_reduce_report, experiment, read_reduce_results(path), origin=read_reduce_origin(path)
    )
