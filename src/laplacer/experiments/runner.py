"""A grid and its folder. Each finished cell is a file of its own, which is all that resuming needs."""

import json
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from laplacer.errors import LaplacerError
from laplacer.experiments.cases import problem_columns
from laplacer.experiments.grid import Cell, Grid
from laplacer.experiments.leakage import Nearest
from laplacer.experiments.measure import Outcome, failure, measure
from laplacer.experiments.results import Row
from laplacer.experiments.trainings import Training, train, with_weights
from laplacer.experiments.workers import Job, Outcomes, Save, Work, in_this_process, in_workers
from laplacer.problem.files import checksum, read_json, validate, write_atomic

CELLS, TRAININGS = "cells", "trainings"
KEEPABLE = ("plans", "weights")


class Run:
    """Runs the cells of a grid that have no result in `folder` yet, and reads all results back as rows."""

    def __init__(self, grid: Grid, folder: Path, command: str = "", *, keep: Collection[str] = ()) -> None:
        self.grid, self.folder, self.command = grid, folder, command
        self.keep, self._trainings = keep, folder.absolute() / TRAININGS
        self._failures: dict[str, Outcome] = {}  # of the cells of each training that has failed, by its key
        # Seed by seed, so that a partial run is balanced; within a seed, in an order that favours no method.
        self.cells = sorted({cell.key: cell for cell in grid.cells}.values(), key=lambda c: (c.seed, c.key))

    def path_of(self, cell: Cell) -> Path:
        return self.folder / CELLS / f"{cell.key}.json"

    def plan_of(self, cell: Cell) -> Path | None:
        """The file of the very plan that the cell's row is about, if it was kept."""
        path = self.folder / CELLS / cell.plan_name
        with suppress(LaplacerError):
            outcome = read_json(self.path_of(cell))
            if isinstance(outcome, dict) and outcome.get("plan") == checksum(path):
                return path
        return None

    def policy_of(self, training: Training) -> Path | None:
        """The file of a training's policy, or None until the training has finished."""
        is_finished = training.seconds_in(self._trainings) is not None
        return training.policy_in(self._trainings) if is_finished else None

    def share(self, shard: int = 0, shards: int = 1) -> list[Cell]:
        """One share of the grid. The cells of a training stay together, so that only one job trains it."""
        units: dict[str, list[Cell]] = {}
        for cell in sorted(self.cells, key=lambda cell: cell.training is None):
            units.setdefault((cell.training or cell).key, []).append(cell)
        chosen = {cell for unit in list(units.values())[shard::shards] for cell in unit}
        return [cell for cell in self.cells if cell in chosen]

    def pending(self, shard: int = 0, shards: int = 1) -> list[Cell]:
        """The cells of one share that have not run yet, have failed, or lack a plan that is to be kept."""
        return [cell for cell in self.share(shard, shards) if not self._is_done(cell)]

    def pending_trainings(self, shard: int = 0, shards: int = 1) -> list[Training]:
        """The unfinished trainings that a pending cell needs, or whose weights are to be kept."""
        return self._unfinished((self.share if "weights" in self.keep else self.pending)(shard, shards))

    def forget(self, methods: Collection[str]) -> None:
        """Delete the results of these methods, so that they run again.

        Their trainings are deleted too, and with them the results of any other method that shares one.
        """
        chosen = [cell for cell in self.grid.cells if cell.label in methods]
        trainings = {cell.training.key for cell in chosen if cell.training}
        for cell in self.grid.cells:
            if cell.label in methods or (cell.training and cell.training.key in trainings):
                self.path_of(cell).unlink(missing_ok=True)
        for key in trainings:
            shutil.rmtree(self._trainings / key, ignore_errors=True)

    def train(self, trainings: Sequence[Training], workers: int) -> Outcomes[Training]:
        """Yield each training as it ends."""
        return _run_all(trainings, partial(train, self._trainings), self._note_failure, workers)

    def execute(self, cells: Sequence[Cell], workers: int) -> Outcomes[Cell]:
        """Yield each cell once it is on disk. With no workers, they run in this process.

        Trainings that they still need run first.
        """
        list(self.train([one for one in self._unfinished(cells) if one.key not in self._failures], workers))
        ready = []
        for cell in cells:
            if cell.training is None:
                ready.append(cell)
            elif failed := self._failures.get(cell.training.key):
                self._save(cell, failed)
                yield cell, failed
            else:
                policy = cell.training.policy_in(self._trainings)
                ready.append(replace(cell, placer=with_weights(cell.placer, policy)))
        work = partial(measure, plan_folder=self.folder / CELLS if "plans" in self.keep else None)
        yield from _run_all(ready, work, self._save, workers)

    def rows(self) -> list[Row]:
        return [row for cell in self.grid.cells if (row := self.row(cell))]

    def row(self, cell: Cell) -> Row | None:
        """The cell's result. None if its file is missing or damaged, so that the cell runs again."""
        try:
            outcome = read_json(self.path_of(cell))
            return validate(Row, outcome | self._labels(cell)) if isinstance(outcome, dict) else None
        except LaplacerError:
            return None

    def _is_done(self, cell: Cell) -> bool:
        if (row := self.row(cell)) is None or row.error:
            return False
        return not (row.fits and "plans" in self.keep) or self.plan_of(cell) is not None

    def _unfinished(self, cells: Sequence[Cell]) -> list[Training]:
        trainings = {cell.training.key: cell.training for cell in cells if cell.training}
        return [training for training in trainings.values() if self.policy_of(training) is None]

    def _note_failure(self, training: Training, outcome: Outcome) -> None:
        self._failures.pop(training.key, None)
        if reason := outcome.get("error"):
            self._failures[training.key] = outcome | failure(f"its pretraining failed: {reason}")

    def _save(self, cell: Cell, outcome: Outcome) -> None:
        if cell.training:
            outcome = outcome | {"pretraining_seconds": cell.training.seconds_in(self._trainings)}
        write_atomic(self.path_of(cell), json.dumps({"cell": str(cell), **outcome}, default=float))

    def _labels(self, cell: Cell) -> Outcome:
        experiment, case = self.grid.experiment, cell.case
        nearest = self.grid.nearest.get(case.graph_label, Nearest())
        return {
            "experiment": self.grid.name,
            "graph": case.graph_label,
            "cluster": case.cluster_label,
            "placer": cell.label,
            "seed": cell.seed,
            "budget": cell.budget_entry.label,
            "budget_title": cell.budget_entry.title,
            "budget_episodes": cell.budget_entry.episodes,
            "threads": cell.budget.threads,
            "cost_model": experiment.cost_model
            if isinstance(experiment.cost_model, str)
            else cell.cost_model.recipe["_target_"],
            "baseline": experiment.baseline or next(iter(experiment.methods)),
            "versus": experiment.methods[cell.label].versus,
            **problem_columns(case.graph, case.cluster, case.entry.microbatches),
            "memory_share": case.entry.memory_share,
            "fingerprint": case.fingerprint[:16],
            "command": self.command,
            "nearest_training_graph": nearest.name,
            "similarity": nearest.similarity,
            "settings": cell.placer.recipe,
        }


def _run_all(jobs: Sequence[Job], work: Work[Job], save: Save[Job], workers: int) -> Outcomes[Job]:
    return in_workers(jobs, work, save, workers) if workers else in_this_process(jobs, work, save)
