"""A grid and its folder. Each finished cell is a file of its own, which is all that resuming needs."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from laplacer.errors import LaplacerError
from laplacer.experiments.cases import problem_columns
from laplacer.experiments.grid import Cell, Grid
from laplacer.experiments.leakage import Nearest
from laplacer.experiments.measure import Outcome
from laplacer.experiments.results import Row
from laplacer.experiments.workers import Outcomes, in_this_process, in_workers
from laplacer.problem.files import read_json, validate, write_atomic

CELLS = "cells"


class Run:
    def __init__(self, grid: Grid, folder: Path) -> None:
        self.grid, self.folder = grid, folder
        # Seed by seed, so that a partial run is balanced; within a seed, in an order that favours no method.
        self.cells = sorted({cell.key: cell for cell in grid.cells}.values(), key=lambda c: (c.seed, c.key))

    def path_of(self, cell: Cell) -> Path:
        return self.folder / CELLS / f"{cell.key}.json"

    def pending(self, shard: int = 0, shards: int = 1) -> list[Cell]:
        """The cells of one share of the grid that have not run yet, or have failed."""
        rows = ((cell, self.row(cell)) for cell in self.cells[shard::shards])
        return [cell for cell, row in rows if row is None or row.error]

    def forget(self, methods: Collection[str]) -> None:
        for cell in self.grid.cells:
            if cell.label in methods:
                self.path_of(cell).unlink(missing_ok=True)

    def execute(self, cells: Sequence[Cell], workers: int) -> Outcomes:
        """Yield each cell once it is on disk. With no workers, they run in this process."""
        return in_workers(cells, self._save, workers) if workers else in_this_process(cells, self._save)

    def rows(self) -> list[Row]:
        return [row for cell in self.grid.cells if (row := self.row(cell))]

    def row(self, cell: Cell) -> Row | None:
        """None where the cell's file is missing or damaged, so that it runs again."""
        try:
            outcome = read_json(self.path_of(cell))
            return validate(Row, outcome | self._labels(cell)) if isinstance(outcome, dict) else None
        except LaplacerError:
            return None

    def _save(self, cell: Cell, outcome: Outcome) -> None:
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
            "budget_episodes": cell.budget_entry.episodes,
            "threads": cell.budget.threads,
            "cost_model": experiment.cost_model
            if isinstance(experiment.cost_model, str)
            else cell.cost_model.recipe["_target_"],
            "baseline": experiment.baseline or next(iter(experiment.methods)),
            "versus": experiment.methods[cell.label].versus,
            **problem_columns(case.graph, case.cluster, case.entry.microbatches),
            "nearest_training_graph": nearest.name,
            "similarity": nearest.similarity,
            "settings": cell.placer.recipe,
        }
