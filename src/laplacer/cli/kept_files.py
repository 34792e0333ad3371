"""`bench keep=[plans,weights]`: copies of a run's plans and policies, under names that people can read."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from laplacer.cli.folders import OutputFolder
from laplacer.cli.manifest import checksum
from laplacer.experiments import Run
from laplacer.experiments.grid import Cell
from laplacer.experiments.spec import BudgetEntry, Experiment
from laplacer.experiments.trainings import POLICY
from laplacer.problem.files import write_atomic

_MOST_LETTERS = 56  # of up to four bytes each, within the 255 of a file's name
Sources = Mapping[str, Path | None]  # by a copy's name; None where there is nothing to copy


def check_kept(bench: Run) -> None:
    """Refuse now if a file of the user's is in the way."""
    for folder, sources in _copies(bench).items():
        OutputFolder(str(folder), list(sources))


def write_kept(bench: Run) -> None:
    """The copy of a cell that now has no plan goes, so that none contradicts results.csv."""
    for folder, sources in _copies(bench).items():
        if any(checksum(folder / name) != (checksum(path) if path else "") for name, path in sources.items()):
            with OutputFolder(str(folder)) as out:
                out.replace(partial(_copy, sources), list(sources))


def _copy(sources: Sources, folder: Path) -> None:
    for name, path in sources.items():
        if path:
            write_atomic(folder / name, path.read_bytes())


def _copies(bench: Run) -> Mapping[Path, Sources]:
    experiment, copies = bench.grid.experiment, defaultdict[Path, dict[str, Path | None]](dict)
    cells = bench.grid.cells if bench.keep else []
    methods = _file_names(experiment.methods)
    budgets = _file_names(_budget(entry, experiment) for entry in experiment.budgets)
    problems = _file_names(map(_problem, cells))
    for cell in cells:
        method, seed = methods[cell.label], f"seed-{cell.seed}"
        if "plans" in bench.keep:
            folder = bench.folder / "plans" / method / budgets[_budget(cell.budget_entry, experiment)] / seed
            copies[folder][f"{problems[_problem(cell)]}.json"] = bench.plan_of(cell)
        if "weights" in bench.keep and cell.training:
            sources = copies[bench.folder / "weights" / method / seed]
            if not sources:
                sources[POLICY] = bench.policy_of(cell.training)
    return copies


def _budget(entry: BudgetEntry, experiment: Experiment) -> str:
    is_shared = sum(other.label == entry.label for other in experiment.budgets) > 1
    return f"{entry.label} {entry.title}".strip() if is_shared else entry.label


def _problem(cell: Cell) -> str:
    return f"{cell.case.graph_label} on {cell.case.cluster_label}"


def _file_names(labels: Iterable[str]) -> dict[str, str]:
    """Spaces become hyphens. A label that loses more, or meets another's name, gets a hash too."""
    names = {label: re.sub(r"[^\w.-]+", "-", label)[:_MOST_LETTERS].strip(".-") for label in labels}
    counts = Counter(name.casefold() for name in names.values())
    for label, name in names.items():
        if not name or name != label.replace(" ", "-") or counts[name.casefold()] > 1:
            code = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:8]
            names[label] = f"{name}-{code}".lstrip("-")
    return names
