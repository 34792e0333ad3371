"""Finding a cluster by its name or path."""

from pathlib import Path

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.cluster_file import cluster_from_dict, preset_unless_file
from laplacer.problem.files import PathLike, as_path, is_json, located, read_json, read_text
from laplacer.problem.yaml_files import MAX_YAML_BYTES, parse_yaml
from laplacer.sources.local import local_cluster
from laplacer.sources.nvidia_smi import topology_cluster
from laplacer.sources.partitioning import is_workload, workload_cluster
from laplacer.sources.pastes import is_topology


def load_cluster(source: PathLike, *, gpu: str | None = None) -> Cluster:
    """A preset, `local`, a cluster file, a dnn-partitioning workload or pasted `nvidia-smi topo -m` output.

    That output lacks the kind of GPU, so `gpu` gives it: "A100", "V100-32GB", "NVIDIA H100 PCIe".
    """
    if not isinstance(gpu, str | None):
        raise LaplacerError(f'gpu = {gpu!r}. Give a name, such as "A100".')
    if isinstance(source, str) and source.strip().casefold() == "local":
        return local_cluster(gpu)
    if preset := preset_unless_file(source):
        _refuse_gpu(gpu, preset.name)
        return preset
    return _read_file(as_path(source), gpu)


def _read_file(path: Path, gpu: str | None) -> Cluster:
    """It is read once, so that it may be a pipe."""
    data, text = (read_json(path), "") if is_json(path) else (None, read_text(path, MAX_YAML_BYTES))
    with located(path):
        if is_topology(text):
            return topology_cluster(text, gpu, path)
        if is_workload(data):
            cluster = workload_cluster(data)
        else:
            cluster = cluster_from_dict(parse_yaml(text) if text else data, path)
        _refuse_gpu(gpu, "the file")
        return cluster


def _refuse_gpu(gpu: str | None, cluster: str) -> None:
    if gpu:
        raise LaplacerError(f"gpu = {gpu!r} has no use: {cluster} names its own devices. Leave it out.")
