"""Experiment `reduce`: what other trees, and a ring, gain over the binomial tree. All of it is simulated."""

import csv
import io
from collections.abc import Iterator, Mapping
from itertools import groupby, product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from laplacer.collectives import choose
from laplacer.experiments.markup import Table
from laplacer.experiments.outputs import write_tables
from laplacer.problem import Cluster
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.files import Record, write_atomic
from laplacer.problem.units import Bytes, Seconds, format_bytes, format_seconds

# What the chooser may use for each method. Every one, the binomial tree too, gets its best segment size.
METHODS: dict[str, dict[str, Any]] = {
    "binomial": {"among": ["binomial"]},
    "k-nomial": {"among": ["knomial"]},
    "hierarchical binomial": {"among": ["hierarchical"], "radices": [2]},
    "hierarchical k-nomial": {"among": ["hierarchical"]},
    "ring": {"among": ["ring"]},
}
PAPER = {"k-nomial": "46%, on small and medium messages", "hierarchical binomial": "30%"}


class ReduceExperiment(Record):
    about: str = ""
    kind: Literal["reduce"]
    collective: Literal["reduce", "broadcast", "all_reduce"] = "reduce"
    ranks: list[Annotated[int, Field(ge=2, le=MAX_DEVICES)]] = Field(min_length=1)
    sizes: list[Bytes] = Field(min_length=1)
    mappings: list[Literal["block", "cyclic"]] = Field(min_length=1)
    source: str = ""
    device: str
    ranks_per_host: Annotated[int, Field(ge=1)]
    link: dict[str, Any]
    network: dict[str, Any]
    overheads: list[Seconds] = Field(min_length=1)

    def cluster(self, ranks: int) -> Cluster:
        counts = np.bincount(np.arange(ranks) // self.ranks_per_host).tolist()
        devices = [{"count": count, "kind": self.device, "host": host} for host, count in enumerate(counts)]
        return Cluster(devices, self.link, network=self.network)


class Result(NamedTuple):
    method: str
    overhead_seconds: float
    mapping: str
    ranks: int
    nbytes: float
    radix: int
    segment_bytes: float | None
    simulated_seconds: float
    gain: float  # the share of the binomial tree's time that is saved


def is_reduce_experiment(content: Any) -> bool:
    return isinstance(content, Mapping) and content.get("kind") == "reduce"


def simulate(experiment: ReduceExperiment) -> Iterator[Result]:
    for ranks in dict.fromkeys(experiment.ranks):
        cluster = experiment.cluster(ranks)
        dealt = np.argsort(np.arange(ranks) % experiment.ranks_per_host, kind="stable").tolist()
        axes = (experiment.overheads, experiment.mappings, experiment.sizes)
        for overhead, mapping, size in dict.fromkeys(product(*axes)):
            setting: dict[str, Any] = {
                "devices": dealt if mapping == "cyclic" else None,
                "overhead": overhead,
            }
            choices = {
                m: choose(experiment.collective, size, cluster, **o, **setting) for m, o in METHODS.items()
            }
            for method, (algorithm, seconds) in choices.items():
                gain = 1 - seconds / choices["binomial"].seconds
                shape = algorithm.radix, algorithm.segment_bytes
                yield Result(method, overhead, mapping, ranks, size, *shape, seconds, gain)


def make_tables(experiment: ReduceExperiment, results: list[Result]) -> list[Table]:
    sizes = sorted({result.nbytes for result in results})
    by_method = {method: sorted(r for r in results if r.method == method) for method in METHODS}
    tables = [_summary(experiment, by_method)]
    for method, own in by_method.items():
        rows = [
            [mapping, format_seconds(overhead), str(ranks), *map(_entry, line)]
            for (overhead, mapping, ranks), line in groupby(own, key=lambda result: result[1:4])
        ]
        title = f"Simulated time of the binomial {experiment.collective}"
        note = "Rows give the mapping of ranks to hosts and the overhead per message."
        if method != "binomial":
            title = f"Simulated gain over the binomial tree: {method}"
            note = "The share of the time saved." + " The best radix is in brackets." * ("k-nomial" in method)
        tables.append(Table(title, note, ["mapping", "overhead", "ranks", *map(format_bytes, sizes)], rows))
    return tables


def _entry(result: Result) -> str:
    if result.method == "binomial":
        return format_seconds(result.simulated_seconds)
    return _gain(result.gain) + f" ({result.radix})" * ("k-nomial" in result.method)


def _gain(gain: float) -> str:
    return f"{1 - gain:.1f}x the time" if gain < -1 else f"{gain:z.0%}"


def _summary(experiment: ReduceExperiment, by_method: dict[str, list[Result]]) -> Table:
    rows = []
    for method, own in list(by_method.items())[1:]:
        for (overhead, mapping), cells in groupby(own, key=lambda result: result[1:3]):
            gains = np.percentile([cell.gain for cell in cells], [0, 50, 100])
            rows.append(
                [method, mapping, format_seconds(overhead), *map(_gain, gains), PAPER.get(method, "-")]
            )
    links = {
        name: ", ".join(f"{k} {v}" for k, v in getattr(experiment, name).items())
        for name in ("link", "network")
    }
    note = (
        f"Over all sizes and rank counts. {experiment.ranks_per_host} {experiment.device} devices to a host. "
        f"Within a host: {links['link']}. Between hosts: {links['network']}. {experiment.source} "
        "The paper (Zhao et al. 2020) ran on another machine, so its figures are no target for these."
    )
    header = ["method", "mapping", "overhead", "least", "median", "most", "the paper reports"]
    return Table(f"Simulated gain over the binomial {experiment.collective}", note, header, rows)


def run_reduce_experiment(experiment: ReduceExperiment, folder: Path) -> list[Table]:
    """Write results.csv, tables.md and tables.tex, and return the tables."""
    results = list(simulate(experiment))
    tables, text = make_tables(experiment, results), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([Result._fields, *results])
    write_atomic(folder / "results.csv", text.getvalue())
    write_tables(folder, "reduce", experiment.about, tables)
    return tables
