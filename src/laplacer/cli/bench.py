"""Run an experiment, and write results.csv, tables and plots to OUT. Run it again to resume.

laplacer bench experiment=quick out=out/quick
laplacer bench experiment=paper out=out/paper workers=40 hydra/launcher=submitit_slurm
"""

import json
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from laplacer.cli.bench_config import BENCH_FILES, ENVIRONMENT_FILE, Config, as_names, kept, make_grid
from laplacer.cli.bench_studies import run_fidelity, run_reduce
from laplacer.cli.command import SWEEP_FILE, Command, Task, as_object
from laplacer.cli.command_line import bench_command
from laplacer.cli.config_file import config_as_input, save_config
from laplacer.cli.folders import OutputFolder
from laplacer.cli.kept_files import check_kept, write_kept
from laplacer.cli.progress import progress_bar
from laplacer.cli.terminal import show, tell
from laplacer.errors import LaplacerError, escape_controls, suggest
from laplacer.experiments import Run, write_report, write_results
from laplacer.experiments.fidelity import is_fidelity_experiment
from laplacer.experiments.grid import Cell
from laplacer.experiments.markup import print_tables
from laplacer.experiments.measure import Outcome, machine, versions
from laplacer.experiments.outputs import REPORT_FILES
from laplacer.experiments.reduce_trees import is_reduce_experiment
from laplacer.experiments.results import RESULTS_FILE
from laplacer.experiments.runner import CELLS, TRAININGS
from laplacer.experiments.trainings import Training
from laplacer.problem.files import write_atomic
from laplacer.problem.hardware import usable_cores
from laplacer.problem.units import format_seconds

_SECONDS_BETWEEN_SAVES = 20  # of results.csv; each cell is saved as it ends
_MOST_WORKERS = 4096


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
        or is_fidelity_experiment(composed.get("experiment"))
    ):
        command.start()
        return
    config = as_object(command.compose_job())
    with _running(config, SWEEP_FILE) as (bench, _):
        jobs = max(1, min(_workers(config, bench), len(bench.cells)))
        try:
            if bench.pending() or bench.pending_trainings():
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
        run_reduce(config)
    elif is_fidelity_experiment(config.experiment):
        run_fidelity(config)
    elif config.shard is not None:  # the command that launched it holds the folder
        bench = Run(make_grid(config), OutputFolder(config.out).path, keep=kept(config))
        if not 0 <= config.shard < (shards := config.workers or 0):
            raise LaplacerError(f"shard = {config.shard} needs workers above it. Shards count from 0.")
        _train(bench, bench.pending_trainings(config.shard, shards), workers=0)
        _execute(bench, bench.pending(config.shard, shards), workers=0, out=None)
    else:
        with _running(config) as (bench, out):
            _train(bench, bench.pending_trainings(), _workers(config, bench))
            _execute(bench, bench.pending(), _workers(config, bench), out)


def _workers(config: Config, bench: Run) -> int:
    return (
        max(1, usable_cores() // bench.grid.experiment.threads) if config.workers is None else config.workers
    )


@contextmanager
def _running(config: Config, *more_files: str) -> Iterator[tuple[Run, OutputFolder]]:
    """Check everything, and take the folder. However the work ends, results.csv has every finished cell."""
    out = OutputFolder(config.out, BENCH_FILES + more_files, config_as_input(replace(config, redo=None)))
    OutputFolder(str(out.path / CELLS))  # only to refuse now if no cell could be saved
    if not 0 <= (config.workers or 0) <= _MOST_WORKERS:
        raise LaplacerError(f"workers = {config.workers}. Give 0 to {_MOST_WORKERS}.")
    bench = Run(make_grid(config), out.path, bench_command(), keep=kept(config))
    redo = as_names(config.redo) or []
    if unknown := [name for name in redo if name not in bench.grid.methods]:
        raise LaplacerError(
            f"redo names {unknown[0]!r}, which does not run. {suggest(unknown[0], bench.grid.methods)}"
        )
    if any(cell.training for cell in bench.cells):
        OutputFolder(str(out.path / TRAININGS))
    elif "weights" in bench.keep:
        warnings.warn("no method has `pretrain`, so there are no weights to keep.", stacklevel=1)
    check_kept(bench)
    with out:
        out.reserve()
        bench.forget(redo)
        _begin(config, bench, out)
        try:
            yield bench, out
        finally:
            out.save(partial(_write_results, bench), [RESULTS_FILE])
            write_kept(bench)
        _report(bench, out)


def _write_results(bench: Run, folder: Path) -> None:
    write_results(bench.rows(), folder / RESULTS_FILE)


def _begin(config: Config, bench: Run, out: OutputFolder) -> None:
    """Replace all in the folder that speaks of an earlier config."""

    def write(folder: Path) -> None:
        _write_results(bench, folder)
        save_config(replace(config, redo=None), folder)
        environment = {"machine": machine(), "versions": versions()}
        write_atomic(folder / ENVIRONMENT_FILE, json.dumps(environment, indent=1))

    out.replace(write, BENCH_FILES)
    pending = bench.pending()
    seconds = sum(cell.budget.seconds or 0 for cell in pending if not cell.budget_entry.episodes)
    spend = f"; their budgets add up to {seconds / 60:.1f} minutes" if seconds else ""
    tell(f"{len(pending)} of {len(bench.cells)} cells to run{spend}.")


def _train(bench: Run, trainings: Sequence[Training], workers: int) -> None:
    if not trainings:
        return
    tell(f"{len(trainings)} pretrainings run first, outside the budgets.")
    with progress_bar() as bar, closing(bench.train(trainings, workers)) as outcomes:
        task = bar.add_task("pretraining", total=len(trainings))
        for done, (training, outcome) in enumerate(outcomes, start=1):
            result = (
                f"FAILED: {outcome['error']}" if "error" in outcome else format_seconds(outcome["seconds"])
            )
            bar.update(task, advance=1)
            tell(escape_controls(f"{done}/{len(trainings)} {training}: {result}"))


def _execute(bench: Run, cells: Sequence[Cell], workers: int, out: OutputFolder | None) -> None:
    """With `out`, results.csv is kept up to date."""
    saved = time.monotonic()
    with progress_bar() as bar, closing(bench.execute(cells, workers)) as outcomes:
        task = bar.add_task("", total=len(cells))
        for done, (cell, outcome) in enumerate(outcomes, start=1):
            line = escape_controls(f"{done}/{len(cells)} {cell}: {_summary(outcome, bench.path_of(cell))}")
            bar.update(task, advance=1, description=line)
            if bar.disable or outcome.get("error"):
                tell(line)
            if out and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                with suppress(LaplacerError):  # no reason to stop: the last save finds another place
                    out.replace(partial(_write_results, bench), [RESULTS_FILE])
                saved = time.monotonic()


def _summary(outcome: Outcome, path: Path) -> str:
    if outcome.get("error"):
        return f"FAILED: {outcome['error']} (more in {path})"
    return format_seconds(outcome["step_time"]) if outcome["fits"] else "no plan fits"


def _report(bench: Run, out: OutputFolder) -> None:
    rows = bench.rows()
    if rows:
        print_tables(out.save(partial(write_report, rows), REPORT_FILES))
    show(f"Wrote results.csv, tables.md, tables.tex and the plots to {bench.folder}")
    if left := bench.pending():
        raise LaplacerError(
            f"{len(left)} of {len(bench.cells)} cells failed, such as {escape_controls(str(left[0]))}. "
            "Run the same command again to retry only those."
        )
    if untrained := bench.pending_trainings():
        raise LaplacerError(f"{escape_controls(str(untrained[0]))} failed. Run this again to retry it.")
