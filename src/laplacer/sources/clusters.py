"""Finding a cluster by its name or path."""

from pathlib import Path

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.cluster_file import cluster_from_dict, preset_unless_file
from laplacer.problem.cluster_warnings import unitless_figures, warn
from laplacer.problem.files import PathLike, Record, as_path, is_json, located, read_json, read_text, validate
from laplacer.problem.units import BytesPerSecond
from laplacer.problem.yaml_files import MAX_YAML_BYTES, parse_yaml
from laplacer.sources.local import local_cluster
from laplacer.sources.nvidia_smi import topology_cluster
from laplacer.sources.partitioning import is_workload, workload_cluster
from laplacer.sources.pastes import is_topology


class _Options(Record):
    network: BytesPerSecond | None = None


def load_cluster(source: PathLike, *, gpu: str | None = None, network: float | str | None = None) -> Cluster:
    """A preset, `local`, a cluster file, a dnn-partitioning workload or pasted `nvidia-smi topo -m` output.

    A preset is any count of a known GPU, as in "4xV100-pcie" or "64xH100". Past eight they form hosts of
    eight, and `network` is one host's total rate, such as "800 Gbit/s".

    Pasted output lacks the kind of GPU, so `gpu` gives it: "A100", "V100-32GB", "NVIDIA H100 PCIe".
    """
    if not isinstance(gpu, str | None):
        raise LaplacerError(f'gpu = {gpu!r}. Give a name, such as "A100".')
    rate = validate(_Options, {"network": network}).network
    warn("load_cluster", unitless_figures("", {"network": network}))
    is_local = isinstance(source, str) and source.strip().casefold() == "local"
    if not is_local and (preset := preset_unless_file(source, rate)):
        _refuse_gpu(gpu, preset.name)
        return preset
    if network is not None:
        raise LaplacerError(
            f"network = {network!r} is for a preset, such as 64xH100, and {str(source)!r} is none. "
            "Leave it out, or set `network` in a cluster file."
        )
    return local_cluster(gpu) if is_local else _read_file(as_path(source), gpu)


def _read_file(path: Path, gpu: str | None) -> Cluster:
    """The file is read only once, so that it may be a pipe."""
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
