"""The frozen problems. A version is a folder here, with an index, the graphs and the best known plans."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from laplacer.cost import Simulator
from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.files import check_version, located, read_json
from laplacer.problem.graph import read_graph

FORMAT, FORMAT_VERSION = "laplacer-dataset", 1
VERSIONS = (1,)
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class Problem:
    """A graph on a cluster. Times are simulated seconds, and never change within a version."""

    name: str
    split: str
    family: str
    microbatches: int
    best_step_time: float
    lower_bound: float
    single_device_time: float  # on the fastest device with the batch whole, memory aside
    _stored: Mapping[str, Any] = field(repr=False)  # its row of the index
    _folder: Path = field(repr=False)

    @cached_property
    def graph(self) -> Graph:
        """Already split into the problem's micro-batches."""
        whole = _graph(self._folder / "graphs" / f"{self._stored['graph']}.json.gz")
        return whole.split_batch(self.microbatches)

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster.from_dict(self._stored["cluster"])

    @cached_property
    def best_plan(self) -> Plan:
        best = read_json(self._folder / "plans" / f"{self.name}.json.gz")
        plan = Simulator(self.graph, self.cluster).plan(best["assignment"], best["order"])
        return replace(plan, placer=self._stored["found_by"], lower_bound=self.lower_bound)


def folder_of(version: int) -> Path:
    return Path(__file__).parent / f"v{version}"


def split_named(split: object) -> str:
    name = str(split).strip().casefold()
    if (name := "validation" if name == "val" else name) not in SPLITS:
        raise LaplacerError(f"split = {split!r} is not known. {suggest(name, SPLITS)}")
    return name


def problems_of(split: object, version: object) -> list[Problem]:
    name = split_named(split)
    return [problem for problem in all_problems(version).values() if problem.split == name]


def all_problems(version: object) -> Mapping[str, Problem]:
    """Every problem of this version by name, in the order that the splits list them."""
    if isinstance(version, bool) or not isinstance(version, Integral) or version not in VERSIONS:
        raise LaplacerError(
            f"version = {version!r} of the dataset is not in this release of laplacer. "
            f"Choose from {list(VERSIONS)}, or upgrade laplacer."
        )
    return _read_index(folder_of(int(version)))


@cache
def _read_index(folder: Path) -> dict[str, Problem]:
    data = read_json(path := folder / "problems.json.gz")
    with located(path):
        rows = check_version(data, FORMAT, FORMAT_VERSION)["problems"]
    keys = ("name", "split", "family", "microbatches", "best_step_time", "lower_bound", "single_device_time")
    return {
        row["name"]: Problem(**{key: row[key] for key in keys}, _stored=row, _folder=folder) for row in rows
    }


@cache
def _graph(path: Path) -> Graph:
    """Problems share their graphs."""
    return read_graph(path)
