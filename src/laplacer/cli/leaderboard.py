"""Score a placer or a folder of plans against PlacementDataset, and rank all the entries in OUT.

  laplacer leaderboard placer=anneal budget.seconds=1 out=out/leaderboard
  laplacer leaderboard plans=my_plans name=mine out=out/leaderboard
  laplacer leaderboard export=true out=out/problems

Run a placer's command again to resume it. With `out` alone, the tables are made again from its entries.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from laplacer.cli.folders import OutputFolder
from laplacer.cli.progress import progress_bar
from laplacer.cli.schema import BudgetKeys, group, key
from laplacer.cli.targets import build
from laplacer.cli.terminal import show, tell
from laplacer.cost.threads import num_threads
from laplacer.datasets.entries import ENTRIES, ENTRY_FILE, Entry, Result, read_entry
from laplacer.datasets.export import INDEX_FILE, export, exported_files
from laplacer.datasets.leaderboard import FILES, runs_of, write_leaderboard
from laplacer.datasets.problems import Problem, problems_of, split_named
from laplacer.datasets.running import plan_file, run_placer, warm_up
from laplacer.datasets.scoring import score_folder
from laplacer.errors import LaplacerError, escape_controls, printable
from laplacer.experiments.fingerprints import recipe_fingerprint
from laplacer.experiments.markup import Table, print_tables
from laplacer.experiments.measure import machine, versions
from laplacer.experiments.origin import source_commit
from laplacer.placers import Budget
from laplacer.placers.catalog import placer_named
from laplacer.placers.protocol import Placer, name_of
from laplacer.problem import Plan
from laplacer.problem.files import as_path, located
from laplacer.problem.hardware import usable_cores
from laplacer.problem.units import format_seconds

_MOST_SEEDS = 100


@dataclass
class Config:
    placer: Any = group("the method to run on every problem; `laplacer list` shows them all", None)
    plans: str | None = key("instead, a folder of plans to score", None)
    name: str | None = key("the entry's; the placer's or the folder's if not given", None)
    split: str = key("train, validation or test", "test")
    version: int = key("of the dataset", 1)
    budget: BudgetKeys = key("of each run; with plans, what you state that they had", BudgetKeys)
    seeds: Any = key("runs of each problem: a count, or for a placer also a list", 1)
    redo: bool = key("true replaces the entry of this name and budget", False)
    export: bool = key("true writes the split's graphs and clusters to out, and scores nothing", False)
    out: str = key("the folder that gathers the entries and their leaderboard", "out/leaderboard")


def run(config: Config) -> None:
    asked = {"placer": config.placer is not None, "plans": config.plans is not None, "export": config.export}
    if len(jobs := [name for name, is_given in asked.items() if is_given]) > 1:
        raise LaplacerError(f"{jobs[0]} and {jobs[1]} are both given. Run a command for each.")
    problems = problems_of(config.split, config.version)
    if config.export:
        with OutputFolder(config.out, files := exported_files(problems)) as out:
            out.replace(partial(export, problems), files)
        show(f"Wrote {len(problems)} problems to {out.path}. {INDEX_FILE} lists them.")
        return
    out = OutputFolder(config.out, FILES)
    _entries_in(out)  # only to refuse a damaged one before the work
    if config.placer is not None:
        _enter_placer(config, problems, out)
        return
    if config.plans is not None:
        _enter_plans(config, out)
    elif not _entries_in(out):
        raise LaplacerError(f"out = {config.out} holds no entry yet. Add placer=<name> or plans=<folder>.")
    _rank(out)


def _enter_plans(config: Config, out: OutputFolder) -> None:
    plans, limits = as_path(config.plans), asdict(config.budget)
    is_stated = config.budget.seconds is not None or config.budget.evaluations is not None
    budget = f"{_label(Budget(**limits))} (stated)" if is_stated else "not stated"
    entry = _new_entry(config, plans.resolve().name, budget, "plans", {"plans": str(plans.resolve())})
    with OutputFolder(str(out.path / ENTRIES / entry.folder_name), [ENTRY_FILE]) as folder:
        _earlier(entry, folder, config.redo)
        results = score_folder(plans, entry.split, config.version, len(entry.seeds), out.path / ENTRIES)
        entry = entry.model_copy(update={"results": results})
        folder.save(entry.save, [ENTRY_FILE])
    for result in results:
        if result.status != "solved":
            tell(f"{escape_controls(result.file)}: {result.status}: {result.reason}")
    if missing := {problem.name: None for problem, result in runs_of(entry) if result.status == "missing"}:
        tell(f"Plans are missing for {len(missing)} problems: {', '.join(missing)}.")


def _enter_placer(config: Config, problems: list[Problem], out: OutputFolder) -> None:
    placer, budget = build(config.placer, "placer"), Budget(**asdict(config.budget))
    placer = placer_named(placer) if isinstance(placer, str) else placer
    budget = replace(budget, threads=min(budget.threads or num_threads(), usable_cores()))
    name = HydraConfig.get().runtime.choices.get("placer") or name_of(placer)
    entry = _new_entry(config, name, _label(budget), "placer", config.placer)
    files = [ENTRY_FILE, *(plan_file(problem, seed) for seed in entry.seeds for problem in problems)]
    with OutputFolder(str(out.path / ENTRIES / entry.folder_name), files) as folder:
        folder.reserve()
        if earlier := _earlier(entry, folder, config.redo):
            entry = earlier.continued_by(entry)
        # Of the plans that `redo` drops, only those that are as laplacer wrote them are removed.
        stale = [] if earlier else [path.name for path in folder.path.glob("*.seed*.json.gz")]
        folder.save(entry.save, [ENTRY_FILE, *stale])
        try:
            entry = _run_pending(entry, placer, budget, folder)
        except KeyboardInterrupt:
            with suppress(LaplacerError, OSError):
                _rank(out)
            tell("Finished runs are kept. Run the same command again to resume.")
            raise
    _rank(out)
    show(f"The plans of {entry.name} are in {folder.path}")
    if failed := [result for result in entry.results if result.status == "failed"]:
        raise LaplacerError(
            f"{len(failed)} of {len(entry.results)} runs failed, such as {failed[0].problem} "
            f"({failed[0].reason}). Run the same command again to retry only those."
        )


def _run_pending(entry: Entry, placer: Placer, budget: Budget, folder: OutputFolder) -> Entry:
    """Each run is on disk before the next begins."""
    problems = problems_of(entry.split, entry.dataset_version)
    done = {
        (result.problem, result.seed)
        for result in entry.results
        if result.status == "no fit" or (result.file and (folder.path / result.file).is_file())
    }
    pending = [(one, seed) for seed in entry.seeds for one in problems if (one.name, seed) not in done]
    tell(f"{len(pending)} of {len(problems) * len(entry.seeds)} runs to do.")
    if pending:
        warm_up(placer, pending[0][0], budget)
    with progress_bar() as bar:
        task = bar.add_task("", total=len(pending))
        for count, (problem, seed) in enumerate(pending, start=1):
            result, plan = run_placer(placer, problem, budget, seed)
            entry, file = entry.with_result(result), plan_file(problem, seed)
            folder.save(partial(_write_run, entry, plan, file), [ENTRY_FILE, file])
            line = escape_controls(
                f"{count}/{len(pending)} {problem.name}, seed {seed}: {_summary(result, problem)}"
            )
            bar.update(task, advance=1, description=line)
            if bar.disable or result.status != "solved":
                tell(line)
    return entry


def _write_run(entry: Entry, plan: Plan | None, file: str, folder: Path) -> None:
    entry.save(folder)
    if plan:
        plan.save(folder / file)


def _summary(result: Result, problem: Problem) -> str:
    if result.step_time is None:
        return f"{result.status}: {result.reason}"
    ratio = result.step_time / problem.best_step_time
    return f"{format_seconds(result.step_time)} (simulated), {ratio:.3f} times the best known"


def _label(budget: Budget) -> str:
    """It is part of an entry's identity, so another wording would keep stored entries from resuming."""
    limits = " or ".join(
        f"{limit:.12g} {unit}"
        for limit, unit in ((budget.seconds, "s"), (budget.evaluations, "evaluations"))
        if limit
    )
    return f"{limits}, {budget.threads} thread{'s' * (budget.threads > 1)}" if budget.threads else limits


def _new_entry(config: Config, name: str, budget: str, source: Any, settings: Mapping[str, Any]) -> Entry:
    if not (name := printable(name if config.name is None else config.name)).strip():
        raise LaplacerError("the entry's name is empty. Add name=<what the table should call it>.")
    return Entry(
        name=name,
        dataset_version=config.version,
        split=split_named(config.split),
        budget=budget,
        seeds=_seeds(config.seeds),
        source=source,
        settings=dict(settings),
        code=recipe_fingerprint(settings)[:16],
        machine=machine() if source == "placer" else "",
        versions=versions(),
        commit=source_commit(),
    )


def _seeds(given: Any) -> list[int]:
    seeds = list(range(min(given, _MOST_SEEDS + 1))) if type(given) is int else given
    is_list = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds)
    if not (is_list and 1 <= len(seeds) <= _MOST_SEEDS):
        raise LaplacerError(
            f"seeds = {given!r}. Give a count from 1 to {_MOST_SEEDS}, or a list such as [0,1]."
        )
    return sorted(set(seeds))


def _earlier(entry: Entry, folder: OutputFolder, redo: bool) -> Entry | None:
    """The same entry from an earlier command. Another one of this name is not replaced unasked."""
    if redo or not (path := folder.path / ENTRY_FILE).exists():
        return None
    earlier = read_entry(path)
    if all(result.status == "failed" for result in earlier.results):  # nothing to lose
        return None
    if (earlier.settings, earlier.code) != (entry.settings, entry.code):
        other = "settings" if earlier.settings != entry.settings else "code or weights"
        raise LaplacerError(
            f"{entry.name!r} with this budget is on the leaderboard already, from "
            f"{'another folder' if entry.source == 'plans' else f'other {other}'}. "
            "Give this one another name=, or replace that one with redo=true."
        )
    return earlier


def _entries_in(out: OutputFolder) -> list[Entry]:
    entries = []
    for path in sorted(out.path.glob(f"{ENTRIES}/*/{ENTRY_FILE}")):
        entries.append(entry := read_entry(path))
        with located(path):
            problems_of(entry.split, entry.dataset_version)
    return entries


def _rank(out: OutputFolder) -> None:
    def write(folder: Path) -> list[Table]:
        return write_leaderboard(_entries_in(out), folder)  # under the lock, so that no entry is left out

    with out:
        print_tables(out.save(write, FILES))
    show(f"Wrote {', '.join(FILES)} to {out.path}")
