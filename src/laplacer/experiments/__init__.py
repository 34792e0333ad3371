"""Grids of runs: describing them, running and resuming them, and their statistics, tables and plots."""

from laplacer.experiments.grid import Grid
from laplacer.experiments.outputs import write_report
from laplacer.experiments.results import Row, read_results, write_results
from laplacer.experiments.runner import Run
from laplacer.experiments.spec import Built, Experiment

__all__ = ["Built", "Experiment", "Grid", "Row", "Run", "read_results", "write_report", "write_results"]
