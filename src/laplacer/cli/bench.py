"""Run an experiment, and write results.csv, tables and plots to OUT. Run it again to resume.

laplacer bench experiment=quick out=out/quick
laplacer bench experiment=paper out=out/paper workers=40 hydra/launcher=submitit_slurm
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from laplacer.cli.bench_config import Config, as_names, make_grid
from laplacer.cli.command import Command, Task, as_object
from laplacer.cli.folders import CONFIG_FILE, save_config, sole_writer, writable_folder
from laplacer.cli.progress import progress_bar
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import Run, write_report, write_results
from laplacer.experiments.grid import Cell
from laplacer.experiments.markup import print_tables
from laplacer.experiments.measure import Outcome, machine, versions
from laplacer.experiments.outputs import REPORT_FILES
from laplacer.experiments.reduce_report import write_reduce_report, write_reduce_results
from laplacer.experiments.reduce_trees import ReduceExperiment, is_reduce_experiment, simulate
from laplacer.experiments.results import RESULTS_FILE
from laplacer.interrupts import ctrl_c_deferred
from laplacer.problem.files import located, validate, write_atomic
from laplacer.problem.hardware import usable_cores
from laplacer.problem.units import format_seconds

_SECONDS_BETWEEN_SAVES = 20  # of results.csv; each cell is saved as it ends
_MOST_WORKERS = 4096
_FILES = (RESULTS_FILE, CONFIG_FILE, *REPORT_FILES)
_GRID_KEYS = ("data", "graphs", "methods", "seeds", "cost_model", "redo", "shard")


def launch(command: Command) -> None:
    """Under one of Hydra's launchers, share the cells among its jobs, and then gather them."""
    composed = command.compose()
    swept = any(
        one.is_sweep_override() for one in OverridesParser.create().parse_overrides(command.overrides)
    )
    if (
        swept
        or composed.hydra.runtime.choices["hydra/launcher"] == "basic"
        or is_reduce_experiment(composed.get("experiment"))
    ):
        command.start()
        return
    config = as_object(command.compose_job())
    with _running(config) as bench:
        jobs = max(1, min(_workers(config, bench), len(bench.cells)))
        try:
            if bench.pending():
                command.sweep(
                    Task("bench"), f"workers={jobs}", f"shard=range({jobs})", "hydra.sweep.subdir=."
                )
        except LaplacerError:
            raise
        except Exception as error:  # a launcher has errors of its own, such as for a job that was cancelled
            reason = str(error).strip().partition("\n")[0]
            raise LaplacerError(
                f"the launcher failed: {reason} Finished cells are kept; run this again."
            ) from None


def run(config: Config) -> None:
    if is_reduce_experiment(config.experiment):
        _run_reduce(config)
    elif config.shard is not None:  # the command that launched it holds the folder
        bench = Run(make_grid(config), writable_folder(config.out))
        if not 0 <= config.shard < (shards := config.workers or 0):
            raise LaplacerError(f"shard = {config.shard} needs workers above it. Shards count from 0.")
        _execute(bench, bench.pending(config.shard, shards), workers=0, gather=False)
    else:
        with _running(config) as bench:
            _execute(bench, bench.pending(), _workers(config, bench), gather=True)


def _run_reduce(config: Config) -> None:
    """No placer runs, so it is one short job with nothing to share out or resume."""
    if unused := [name for name, value in vars(config).items() if name in _GRID_KEYS and value is not None]:
        raise LaplacerError(
            f"experiment reduce takes no {unused[0]}. Set experiment.ranks or experiment.sizes."
        )
    out = writable_folder(config.out, *_FILES)
    with located("experiment reduce"):
        experiment = validate(ReduceExperiment, config.experiment)
        results = list(simulate(experiment))
    with sole_writer(out):
        _remove_report(out)
        write_reduce_results(results, out / RESULTS_FILE)
        save_config(config, out)
        print_tables(write_reduce_report(experiment, results, out))
    print(f"Wrote results.csv, tables.md and tables.tex to {out}")


def _workers(config: Config, bench: Run) -> int:
    return (
        max(1, usable_cores() // bench.grid.experiment.threads) if config.workers is None else config.workers
    )


@contextmanager
def _running(config: Config) -> Iterator[Run]:
    """Check everything, and take the folder. However the work ends, results.csv has every finished cell."""
    out = writable_folder(config.out, *_FILES)
    if not 0 <= (config.workers or 0) <= _MOST_WORKERS:
        raise LaplacerError(f"workers = {config.workers}. Give 0 to {_MOST_WORKERS}.")
    bench, redo = Run(make_grid(config), out), as_names(config.redo) or []
    if unknown := [name for name in redo if name not in bench.grid.methods]:
        raise LaplacerError(
            f"redo names {unknown[0]!r}, which does not run. {suggest(unknown[0], bench.grid.methods)}"
        )
    with sole_writer(out):
        bench.forget(redo)
        _begin(config, bench)
        try:
            yield bench
        finally:
            with ctrl_c_deferred():
                write_results(bench.rows(), out / RESULTS_FILE)
        _report(bench)


def _begin(config: Config, bench: Run) -> None:
    """Replace all in the folder that speaks of an earlier config."""
    with ctrl_c_deferred():
        write_results(bench.rows(), bench.folder / RESULTS_FILE)
        _remove_report(bench.folder)
        save_config(replace(config, redo=None), bench.folder)
        environment = {"machine": machine(), "versions": versions()}
        write_atomic(bench.folder / "environment.json", json.dumps(environment, indent=1))
    pending = bench.pending()
    seconds = sum(cell.budget.seconds or 0 for cell in pending if not cell.budget_entry.episodes)
    spend = f"; their budgets add up to {seconds / 60:.1f} minutes" if seconds else ""
    print(f"{len(pending)} of {len(bench.cells)} cells to run{spend}.", file=sys.stderr)


def _remove_report(folder: Path) -> None:
    for name in REPORT_FILES:
        (folder / name).unlink(missing_ok=True)


def _execute(bench: Run, cells: Sequence[Cell], workers: int, gather: bool) -> None:
    saved = time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task("", total=len(cells))
        for done, (cell, outcome) in enumerate(bench.execute(cells, workers), start=1):
            line = f"{done}/{len(cells)} {cell}: {_summary(outcome, bench.path_of(cell))}"
            bar.update(task, advance=1, description=line)
            if bar.disable or outcome.get("error"):
                print(line, file=sys.stderr)
            if gather and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                write_results(bench.rows(), bench.folder / RESULTS_FILE)
                saved = time.monotonic()


def _summary(outcome: Outcome, path: Path) -> str:
    if outcome.get("error"):
        return f"FAILED: {outcome['error']} (more in {path})"
    return format_seconds(outcome["step_time"]) if outcome["fits"] else "no plan fits"


def _report(bench: Run) -> None:
    rows = bench.rows()
    if rows:
        print_tables(write_report(rows, bench.folder))
    print(f"Wrote results.csv, tables.md, tables.tex and the plots to {bench.folder}")
    if left := bench.pending():
        raise LaplacerError(
            f"{len(left)} of {len(bench.cells)} cells failed, such as {left[0]}. "
            "Run the same command again to retry only those."
        )
