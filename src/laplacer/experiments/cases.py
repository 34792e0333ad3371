"""The problems of an experiment: each of its graphs on each of its clusters."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from laplacer.cost import Simulator
from laplacer.errors import LaplacerError, suggest
from laplacer.experiments.spec import ClusterSource, Experiment, GraphEntry
from laplacer.problem import Cluster, Graph
from laplacer.problem.files import as_path, located, validate
from laplacer.sources import load_cluster, load_graph
from laplacer.sources.options import DEFAULT_OPTIMIZER, Options


@dataclass(frozen=True, eq=False)
class Case:
    """One problem: a graph on a cluster, with the labels that the experiment gives them."""

    graph_label: str
    cluster_label: str
    entry_label: str  # differs from `graph_label` where the entry finds many files
    entry: GraphEntry
    graph: Graph
    cluster: Cluster

    @cached_property
    def fingerprint(self) -> str:
        return problem_fingerprint(self.graph, self.cluster, self.entry.microbatches)


def problem_fingerprint(graph: Graph, cluster: Cluster, microbatches: int = 1) -> str:
    """A digest of all in a problem that a run depends on. Runs with equal digests share their result.

    The fingerprints of a graph and of a cluster are not enough, since they leave out what a plan survives
    a change of: op times, state, groups and the host's overhead.
    """
    digest = hashlib.sha256(f"{cluster.fingerprint} {microbatches}".encode())
    for column in fields(graph):
        if column.name not in ("name", "info"):
            digest.update(_content(getattr(graph, column.name)))
    # The rest is added only where it is set, so that other problems keep the digests of stored results.
    info = graph.info
    if info.get("tf32") is not None or info.get("compiled"):  # they change times, but no column
        digest.update(_content([info.get("tf32"), bool(info.get("compiled"))]))
    if info.get("optimizer") not in (None, DEFAULT_OPTIMIZER):  # equal state may need unequal workspace
        digest.update(_content(info["optimizer"]))
    overheads = [device.host_overhead for device in cluster.devices]
    if any(overhead is not None for overhead in overheads):
        digest.update(_content(overheads))
    return digest.hexdigest()


def problem_columns(graph: Graph, cluster: Cluster, microbatches: int = 1) -> dict[str, Any]:
    """The columns of a `Row` that describe the problem."""
    return {
        "ops": graph.num_ops * microbatches,
        "devices": cluster.num_devices,
        "bandwidth": cluster.bandwidth.min() if cluster.num_devices > 1 else None,
        "memory": cluster.memory.min(),
    }


def _content(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"".join(_content(part) for pair in value.items() for part in pair)
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()


def load_cases(experiment: Experiment, data: str | None, only: Collection[str] | None) -> list[Case]:
    clusters = {label: _cluster(label, entry) for label, entry in experiment.clusters.items()}
    sources = [found for label, entry in experiment.graphs.items() for found in _sources(label, entry, data)]
    labels = [label for label, _, _ in sources]
    for name in only or ():
        if name not in labels:
            raise LaplacerError(f"graphs names {name!r}, which the experiment lacks. {suggest(name, labels)}")
    cases = []
    for label, entry_label, source in sources:
        if only is None or label in only:
            entry = experiment.graphs[entry_label]
            with located(f"graphs.{entry_label}"):
                graph = load_graph(source, **{one.name: getattr(entry, one.name) for one in fields(Options)})
                for name in entry.clusters or clusters:
                    cluster = _sized(
                        clusters[name], graph.split_batch(entry.microbatches), entry.memory_share
                    )
                    cases.append(Case(label, name, entry_label, entry, graph, cluster))
    return cases


def _cluster(label: str, entry: str | dict[str, Any]) -> Cluster:
    with located(f"clusters.{label}"):
        if isinstance(entry, dict) and (entry.keys() & {"source", "gpu"} or entry.keys() == {"network"}):
            named = validate(ClusterSource, entry)
            return load_cluster(named.source or label, gpu=named.gpu, network=named.network)
        if entry and isinstance(entry, dict):
            return Cluster.from_dict(entry, name=label)
        return load_cluster(str(entry or label))


def _sources(label: str, entry: GraphEntry, data: str | None) -> Iterator[tuple[str, str, str]]:
    """The label, the entry's label and the source of each graph that an entry stands for."""
    if entry.find is None:
        yield label, label, entry.source or label
        return
    if data is None:
        raise LaplacerError(f"graphs.{label} reads {entry.find} from a folder. Add data=<that folder>.")
    folder = as_path(data).resolve()
    try:
        paths = sorted(folder.glob(entry.find.lstrip("/")))
    except (ValueError, IndexError):
        raise LaplacerError(
            f"graphs.{label}.find = {entry.find!r}. Give a pattern such as **/graph.txt."
        ) from None
    if not paths:
        raise LaplacerError(
            f"data = {data}: no file there matches {entry.find}. Give the folder of profiles."
        )
    names = [path.parent.name if path.stem == "graph" else path.stem for path in paths]
    counts = Counter(names)
    for name, path in zip(names, paths, strict=True):
        yield name if counts[name] == 1 else str(path.relative_to(folder)), label, str(path)


def _sized(cluster: Cluster, graph: Graph, memory_share: float | None) -> Cluster:
    if memory_share is None:
        return cluster
    alone = Simulator(graph, cluster).peak_memory(np.zeros((1, graph.num_groups), int))[0, 0]
    return cluster.with_memory(float(max(1, round(memory_share * alone))))
