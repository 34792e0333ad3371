"""Experiment `reduce`: what other trees, and a ring, gain over the binomial tree. All of it is simulated."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat

from laplacer.collectives import choose
from laplacer.problem import Cluster
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.files import Record
from laplacer.problem.units import Bytes, Quantity, Seconds

# What the chooser may use for each method. Every one, the binomial tree too, gets its best segment size.
METHODS: dict[str, dict[str, Any]] = {
    "binomial": {"among": ["binomial"]},
    "k-nomial": {"among": ["knomial"]},
    "hierarchical binomial": {"among": ["hierarchical"], "radices": [2]},
    "hierarchical k-nomial": {"among": ["hierarchical"]},
    "ring": {"among": ["ring"]},
}


RankMapping = Literal["block", "cyclic"]  # fill each host before the next, or deal ranks to hosts in turn


class ReduceExperiment(Record):
    about: str = ""
    kind: Literal["reduce"]
    collective: Literal["reduce", "broadcast", "all_reduce"] = "reduce"
    ranks: list[Annotated[int, Field(ge=2, le=MAX_DEVICES)]] = Field(min_length=1)
    sizes: list[Bytes] = Field(min_length=1)
    mappings: list[RankMapping] = Field(min_length=1)
    source: str = ""
    device: str
    ranks_per_host: Annotated[int, Field(ge=1)]
    link: dict[str, Any]
    network: dict[str, Any]
    overheads: list[Seconds] = Field(min_length=1)

    def cluster(self, ranks: int) -> Cluster:
        counts = np.bincount(np.arange(ranks) // self.ranks_per_host).tolist()
        devices = [{"count": count, "kind": self.device, "host": host} for host, count in enumerate(counts)]
        network = self.network if len(devices) > 1 else None
        return Cluster.from_dict({"devices": devices, "link": self.link, "network": network})


class Result(NamedTuple):
    method: str
    overhead_seconds: Quantity
    mapping: RankMapping
    ranks: int
    nbytes: Quantity
    radix: int
    segment_bytes: Quantity | None
    simulated_seconds: Quantity
    gain: FiniteFloat  # the share of the binomial tree's time that is saved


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
