"""Rebuild an experiment's tables and plots from its results.csv, without running anything.

laplacer tables results=out/paper
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from laplacer.cli.config_file import CONFIG_FILE
from laplacer.cli.folders import OutputFolder
from laplacer.cli.schema import key
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import read_results, write_report
from laplacer.experiments.markup import Table, print_tables
from laplacer.experiments.outputs import REPORT_FILES, TABLE_FILES
from laplacer.experiments.reduce_report import is_reduce_results, read_reduce_results, write_reduce_report
from laplacer.experiments.reduce_trees import ReduceExperiment, is_reduce_experiment
from laplacer.experiments.results import results_file
from laplacer.problem.files import located, validate
from laplacer.problem.yaml_files import read_yaml

WriteReport = Callable[[Path], list[Table]]


@dataclass
class Config:
    results: str = key("a results.csv, or the folder that holds it")
    baseline: str | None = key("compare every method with this one, not with the experiment's", None)
    out: str | None = key("the folder for the tables and plots; that of results.csv if not given", None)


def run(config: Config) -> None:
    path = results_file(config.results)
    is_reduce = is_reduce_results(path)
    names = TABLE_FILES if is_reduce else REPORT_FILES
    with OutputFolder(config.out or str(path.parent), names) as out:
        write = (_of_reduce_trees if is_reduce else _of_placers)(path, config.baseline)
        print_tables(out.save(write, REPORT_FILES))
    show(f"Wrote tables.md, tables.tex and any plots to {out.path}")


def _of_placers(path: Path, baseline: str | None) -> WriteReport:
    rows = read_results(path)
    if baseline:
        if baseline not in (methods := dict.fromkeys(row.placer for row in rows)):
            raise LaplacerError(f"baseline = {baseline!r} has no run. {suggest(baseline, methods)}")
        rows = [row.model_copy(update={"baseline": baseline}) for row in rows]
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
    return partial(write_reduce_report, experiment, read_reduce_results(path))
