"""The two experiments of `laplacer bench` that run no placer: reduce trees, and the simulator's fidelity."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from laplacer.cli.bench_config import BENCH_FILES, Config
from laplacer.cli.command_line import bench_command
from laplacer.cli.config_file import CONFIG_FILE, config_as_input, save_config
from laplacer.cli.folders import OutputFolder
from laplacer.cli.progress import progress_bar
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError
from laplacer.experiments.fidelity import FidelityExperiment, compare
from laplacer.experiments.fidelity_report import FIDELITY_FILES, write_fidelity_report
from laplacer.experiments.markup import Table, print_tables
from laplacer.experiments.origin import origin_of, source_name
from laplacer.experiments.outputs import TABLE_FILES
from laplacer.experiments.reduce_report import write_reduce_report, write_reduce_results
from laplacer.experiments.reduce_trees import ReduceExperiment, simulate
from laplacer.experiments.results import RESULTS_FILE
from laplacer.problem.files import located, validate

_GRID_KEYS = ("data", "graphs", "methods", "seeds", "cost_model", "keep", "redo", "shard")


def run_reduce(config: Config) -> None:
    """No placer runs, so it is one short job with nothing to share out or resume."""
    _refuse_keys(config, "reduce", _GRID_KEYS, "Set experiment.ranks or experiment.sizes.")
    out = OutputFolder(config.out, (RESULTS_FILE, CONFIG_FILE, *TABLE_FILES), config_as_input(config))
    with located("experiment reduce"):
        experiment = validate(ReduceExperiment, config.experiment)
        results = list(simulate(experiment))

    def write(folder: Path) -> list[Table]:
        write_reduce_results(results, folder / RESULTS_FILE, bench_command(), source_name())
        save_config(config, folder)
        return write_reduce_report(experiment, results, folder, origin_of(bench_command(), source_name()))

    with out:
        print_tables(out.save(write, BENCH_FILES))
    show(f"Wrote results.csv, tables.md and tables.tex to {out.path}")


def run_fidelity(config: Config) -> None:
    """One job. It resumes through `experiment.cache`, since tracing is all that takes time."""
    _refuse_keys(
        config, "fidelity", set(_GRID_KEYS) - {"data"}, "Set experiment.sources or experiment.share."
    )
    out = OutputFolder(config.out, (*FIDELITY_FILES, CONFIG_FILE), config_as_input(config))
    with located("experiment fidelity"), progress_bar() as bar:
        experiment = validate(FidelityExperiment, config.experiment)
        results = compare(experiment, config.data, partial(bar.track, description="Tracing"))

    def write(folder: Path) -> list[Table]:
        save_config(config, folder)
        return write_fidelity_report(experiment, results, folder, origin_of(bench_command(), source_name()))

    with out:
        print_tables(out.save(write, (*BENCH_FILES, *FIDELITY_FILES)))
    show(f"Wrote {', '.join(FIDELITY_FILES)} to {out.path}")


def _refuse_keys(config: Config, experiment: str, keys: Collection[str], remedy: str) -> None:
    if unused := [name for name, value in vars(config).items() if name in keys and value is not None]:
        raise LaplacerError(f"experiment {experiment} takes no {unused[0]}. {remedy}")
