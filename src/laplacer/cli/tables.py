"""Rebuild an experiment's tables and plots from its results.csv, without running anything.

laplacer tables results=out/paper
"""

from dataclasses import dataclass

from laplacer.cli.folders import writable_folder
from laplacer.cli.schema import key
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import read_results, write_report
from laplacer.experiments.markup import print_tables
from laplacer.problem.files import as_path


@dataclass
class Config:
    results: str = key("a results.csv, or the folder that holds it")
    baseline: str | None = key("compare every method with this one, not with the experiment's", None)
    out: str | None = key("the folder for the tables and plots; that of results.csv if not given", None)


def run(config: Config) -> None:
    rows, path = read_results(config.results), as_path(config.results)
    if config.baseline:
        if config.baseline not in (methods := {row.placer for row in rows}):
            raise LaplacerError(
                f"baseline = {config.baseline!r} has no run. {suggest(config.baseline, methods)}"
            )
        rows = [row.model_copy(update={"baseline": config.baseline}) for row in rows]
    out = writable_folder(config.out or str(path if path.is_dir() else path.parent))
    print_tables(write_report(rows, out))
    print(f"Wrote tables.md, tables.tex and the plots to {out}")
