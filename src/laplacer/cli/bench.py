"""Run an experiment, and write results.csv, tables and plots to OUT. Run it again to resume.

laplacer bench experiment=quick out=out/quick
laplacer bench experiment=paper out=out/paper workers=40 hydra/launcher=submitit_slurm
"""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser

from laplacer.cli.driver import Command, Task, as_object
from laplacer.cli.folders import CONFIG_FILE, save_config, writable_folder
from laplacer.cli.loader import config_named
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import BudgetKeys, group, key
from laplacer.cli.targets import build, defaults_of
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments import Built, Experiment, Grid, Run, write_report, write_results
from laplacer.experiments.grid import Cell
from laplacer.experiments.markup import print_tables
from laplacer.experiments.measure import Outcome, machine, versions
from laplacer.experiments.outputs import REPORT_FILES
from laplacer.experiments.reduce_trees import ReduceExperiment, is_reduce_experiment, run_reduce_experiment
from laplacer.problem.files import located, validate, write_atomic
from laplacer.problem.units import format_seconds

_SECONDS_BETWEEN_SAVES = 20  # of results.csv; each cell is saved as it ends
_MOST_WORKERS = 4096
_GRID_KEYS = ("data", "graphs", "methods", "seeds", "cost_model", "redo", "shard")


@dataclass
class Config:
    experiment: Any = group("the grid of runs; `laplacer list` shows them all")
    out: str = key("the folder for results.csv and all else", "out")
    data: str | None = key("the folder in which graphs are found, for experiment=measured", None)
    graphs: Any = key("run only these, such as [vgg16,nmt]", None)
    methods: Any = key("run only these, such as [heft,anneal]", None)
    seeds: Any = key("a count or a list, in place of the experiment's", None)
    budget: BudgetKeys = key("in place of the experiment's", BudgetKeys)
    cost_model: Any = group("in place of the experiment's", None)
    redo: Any = key("methods whose finished cells are run again", None)
    workers: int | None = key("processes or launcher jobs; cores / threads if not given; 0: none", None)
    shard: int | None = key("run only this share out of `workers`; a launcher's jobs get it set", None)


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
    bench = _prepare(config)
    pending, jobs = bench.pending(), max(1, min(_workers(config, bench), len(bench.cells)))
    try:
        if pending:
            command.sweep(Task("bench"), f"workers={jobs}", f"shard=range({jobs})", "hydra.sweep.subdir=.")
    except LaplacerError:
        raise
    except Exception as error:  # a launcher has errors of its own, such as for a job that was cancelled
        reason = str(error).strip().partition("\n")[0]
        raise LaplacerError(
            f"the launcher failed: {reason} Finished cells are kept; run this again."
        ) from None
    finally:
        write_results(bench.rows(), bench.folder / "results.csv")
    _report(bench)


def run(config: Config) -> None:
    if is_reduce_experiment(config.experiment):
        _run_reduce(config)
        return
    if config.shard is not None:
        bench = Run(_grid(config), writable_folder(config.out))
        if not 0 <= config.shard < (shards := config.workers or 0):
            raise LaplacerError(f"shard = {config.shard} needs workers above it. Shards count from 0.")
        _execute(bench, bench.pending(config.shard, shards), workers=0, gather=False)
        return
    bench = _prepare(config)
    try:
        _execute(bench, bench.pending(), _workers(config, bench), gather=True)
    finally:
        write_results(bench.rows(), bench.folder / "results.csv")
    _report(bench)


def _run_reduce(config: Config) -> None:
    """No placer runs, so it is one short job with nothing to share out or resume."""
    if unused := [name for name, value in vars(config).items() if name in _GRID_KEYS and value is not None]:
        raise LaplacerError(
            f"experiment reduce takes no {unused[0]}. Set experiment.ranks or experiment.sizes."
        )
    out = writable_folder(config.out, "results.csv", CONFIG_FILE, *REPORT_FILES)
    with located("experiment reduce"):
        print_tables(run_reduce_experiment(validate(ReduceExperiment, config.experiment), out))
    save_config(config, out)
    print(f"Wrote results.csv, tables.md and tables.tex to {out}")


def _workers(config: Config, bench: Run) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // bench.grid.experiment.threads) if config.workers is None else config.workers


def _prepare(config: Config) -> Run:
    """Check everything, then clear the folder of all that speaks of an earlier config."""
    out = writable_folder(config.out, "results.csv", CONFIG_FILE, *REPORT_FILES)
    if not 0 <= (config.workers or 0) <= _MOST_WORKERS:
        raise LaplacerError(f"workers = {config.workers}. Give 0 to {_MOST_WORKERS}.")
    bench, redo = Run(_grid(config), out), _names(config.redo) or []
    if unknown := [name for name in redo if name not in bench.grid.methods]:
        raise LaplacerError(
            f"redo names {unknown[0]!r}, which does not run. {suggest(unknown[0], bench.grid.methods)}"
        )
    bench.forget(redo)
    for name in REPORT_FILES:
        (out / name).unlink(missing_ok=True)
    write_results(bench.rows(), out / "results.csv")
    save_config(replace(config, redo=None), out, "data")
    write_atomic(
        out / "environment.json", json.dumps({"machine": machine(), "versions": versions()}, indent=1)
    )
    pending = bench.pending()
    seconds = sum(cell.budget.seconds or 0 for cell in pending if not cell.budget_entry.episodes)
    spend = f"; their budgets add up to {seconds / 60:.1f} minutes" if seconds else ""
    print(f"{len(pending)} of {len(bench.cells)} cells to run{spend}.", file=sys.stderr)
    return bench


def _names(value: Any) -> list[str] | None:
    return None if value is None else [str(one) for one in (value if isinstance(value, list) else [value])]


def _grid(config: Config) -> Grid:
    choices = HydraConfig.get().runtime.choices
    name = choices.get("experiment") or "unnamed"
    with located(f"experiment {name}"):
        experiment = validate(Experiment, config.experiment)
        changes = {"seeds": config.seeds, "threads": config.budget.threads, "cost_model": config.cost_model}
        content = experiment.model_dump() | {
            key: value for key, value in changes.items() if value is not None
        }
        if config.budget.seconds is not None or config.budget.evaluations is not None:
            given = {"seconds": config.budget.seconds, "evaluations": config.budget.evaluations}
            content["budgets"] = [given, *(budget for budget in content["budgets"] if budget["episodes"])]
        only = {"graphs": _names(config.graphs), "methods": _names(config.methods)}
        return Grid(name, validate(Experiment, content), _build, data=config.data, **only)


def _build(kind: str, choice: str | Mapping[str, Any], settings: Mapping[str, Any]) -> Built:
    node = {**(config_named(kind, choice) if isinstance(choice, str) else choice), **settings}
    value = build(node, kind, **({"_partial_": True} if kind == "cost_model" else {}))
    if kind == "placer" and not hasattr(value, "place"):
        raise LaplacerError(f"{node['_target_']} is no placer. Give it place(simulator, budget, seed).")
    return Built(value, defaults_of(node["_target_"], kind) | node)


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
                write_results(bench.rows(), bench.folder / "results.csv")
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
