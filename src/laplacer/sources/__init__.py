"""Where graphs and clusters come from: traced models, bundled graphs and foreign files."""

from typing import TYPE_CHECKING, Any

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, read_cluster
from laplacer.problem.files import PathLike
from laplacer.sources.bundle import bundled_graphs
from laplacer.sources.graphs import load_graph
from laplacer.sources.local import local_cluster
from laplacer.sources.nvidia_smi import read_topology_cluster
from laplacer.sources.partitioning import read_workload_cluster

if TYPE_CHECKING:
    from laplacer.sources.tracing import trace

__all__ = ["bundled_graphs", "load_cluster", "load_graph", "trace"]


def load_cluster(source: PathLike, *, gpu: str | None = None) -> Cluster:
    """A preset, `local`, a cluster file, a dnn-partitioning workload or pasted `nvidia-smi topo -m` output.

    That output lacks the kind of GPU, so `gpu` gives it: "A100", "V100-32GB".
    """
    if not isinstance(gpu, str | None):
        raise LaplacerError(f'gpu = {gpu!r}. Give a name, such as "A100".')
    if isinstance(source, str) and source.strip().casefold() == "local":
        return local_cluster(gpu)
    if cluster := read_topology_cluster(source, gpu):
        return cluster
    cluster = read_workload_cluster(source) or read_cluster(source)
    if gpu:
        raise LaplacerError(
            f"gpu = {gpu!r} has no use: cluster {source} names its own devices. Leave it out."
        )
    return cluster


def __getattr__(name: str) -> Any:
    if name == "trace":  # on first use, because it imports torch
        from laplacer.sources.tracing import trace

        return trace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
