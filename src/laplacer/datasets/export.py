"""The problems as graph and cluster files, for `laplacer place` and for other programs."""

from collections.abc import Sequence
from pathlib import Path

from laplacer.datasets.problems import Problem
from laplacer.experiments.csv_files import write_csv

INDEX_FILE = "problems.csv"
_COLUMNS = ("name", "split", "family", "microbatches", "best_step_time", "lower_bound", "single_device_time")


def _files_of(problem: Problem) -> dict[str, str]:
    return {"graph": f"{problem.name}.graph.json.gz", "cluster": f"{problem.name}.cluster.yaml"}


def exported_files(problems: Sequence[Problem]) -> list[str]:
    return [INDEX_FILE, *(name for problem in problems for name in _files_of(problem).values())]


def export(problems: Sequence[Problem], folder: Path) -> None:
    lines = []
    for problem in problems:
        files = _files_of(problem)
        problem.graph.save(folder / files["graph"])
        problem.cluster.save(folder / files["cluster"])
        sizes = {"ops": problem.graph.whole.num_ops, "devices": problem.cluster.num_devices}
        lines.append({column: getattr(problem, column) for column in _COLUMNS} | sizes | files)
    write_csv(folder / INDEX_FILE, lines)
