"""NCCL's measured times, each on the preset that stands for its machine, beside the predicted ones."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from laplacer.collectives import nccl_seconds
from laplacer.collectives.nccl import RING_COLLECTIVES
from laplacer.errors import LaplacerError
from laplacer.fidelity.data_files import read_cases
from laplacer.problem import Cluster
from laplacer.problem.files import PathLike, as_path
from laplacer.problem.kinds import read_gpu_name
from laplacer.problem.machines import HOST_SIZE
from laplacer.sources import load_cluster

FITTED_SOURCES = ("aic", "aws")  # the shipped coefficients saw no other
_FILES = ("aic_nccl.csv", "aws_2node_allreduce.csv", "vidur_nccl.csv", "vtrain_allreduce.csv")
_NETWORKS = {"efa_400gbps_per_node": "400 Gbit/s", "efa_3200gbps_per_node": "3200 Gbit/s"}
_VIDUR_A100_NETWORK = "7.8 GB/s"  # what its sends reach
_UNDESCRIBED_NETWORK = "the network is not described, so the preset's is assumed"


class Measurement(NamedTuple):
    source: str
    gpu: str  # its kind
    collective: str
    nbytes: float
    seconds: float
    cluster: Cluster
    devices: tuple[int, ...]
    caveat: str  # why the preset may not be the measured machine; usually empty

    @property
    def hosts(self) -> int:
        return len({self.cluster.host_of[device] for device in self.devices})

    @property
    def is_fitted(self) -> bool:
        """Whether a shipped figure was taken from it. The rate of a V100's NVLink was."""
        return (self.source in FITTED_SOURCES and not self.caveat) or self.gpu == "V100"


class Prediction(NamedTuple):
    source: str
    gpu: str
    cluster: str
    collective: str
    ranks: int
    hosts: int
    nbytes: float
    measured_seconds: float
    predicted_seconds: float
    is_fitted: bool
    caveat: str

    @property
    def error(self) -> float:
        return self.predicted_seconds / self.measured_seconds - 1


def compare(data: PathLike) -> list[Prediction]:
    """The prediction for each measurement in the folder `collectives` of `data`."""
    return [
        Prediction(
            *(one.source, one.gpu, one.cluster.name, one.collective, len(one.devices), one.hosts, one.nbytes),
            one.seconds,
            nccl_seconds(one.collective, one.nbytes, one.cluster, devices=one.devices),
            one.is_fitted,
            one.caveat,
        )
        for one in read_measurements(data)
    ]


def read_measurements(data: PathLike) -> list[Measurement]:
    folder = as_path(data) / "collectives"
    if not (paths := [folder / name for name in _FILES if (folder / name).is_file()]):
        raise LaplacerError(f"{folder} has none of {', '.join(_FILES)}. Give the folder that holds it.")
    return [one for path in paths for one in read_cases(path, _measurements)]


def _measurements(row: Mapping[str, str]) -> Iterator[Measurement]:
    """A row has one measurement, or none if its collective is not modelled, such as all-to-all."""
    collective = row["collective"].casefold().replace("send_recv", "send")
    nbytes, seconds = float(row["size_bytes"]), float(row["time_ms"]) / 1e3
    ranks, on_a_host, wiring = int(row["ranks"]), int(row["ranks_per_node"]), row["interconnect"].casefold()
    if not (0 <= nbytes < math.inf and 0 < seconds < math.inf and 0 < on_a_host <= min(ranks, HOST_SIZE)):
        raise LaplacerError(
            f"{nbytes:g} bytes take {seconds:g} s on {ranks} ranks, {on_a_host} to a node. "
            f"Give positive numbers, with at most {HOST_SIZE} to a node."
        )
    if collective not in (*RING_COLLECTIVES, "send") or not nbytes:
        return
    if (gpu := read_gpu_name(row["gpu"])) is None:
        raise LaplacerError(f"the GPU {row['gpu']!r} is not known. Drop its rows.")
    hosts, suffix = math.ceil(ranks / on_a_host), "-PCIe-nvlink" * (wiring == "pairwise_nvlink")
    network = _NETWORKS.get(wiring)
    caveat = _UNDESCRIBED_NETWORK if hosts > 1 and not network else ""
    if caveat and (gpu.kind, wiring, collective) == ("A100-80GB", "dgx", "all_reduce"):
        network, caveat = _VIDUR_A100_NETWORK, "the network is not described, so its sends' rate is assumed"
    cluster = _preset(f"{hosts * HOST_SIZE}x{gpu.kind}{suffix}", network)
    devices = tuple(rank // on_a_host * HOST_SIZE + rank % on_a_host for rank in range(ranks))
    if (gpu.kind == "L40S" and ranks > 2) or (gpu.kind == "A40" and hosts == 1):
        caveat = "a badly connected host, which reaches under a quarter of its PCIe links' rate"
    source = row["source"].partition(":")[0]
    yield Measurement(source, gpu.kind, collective, nbytes, seconds, cluster, devices, caveat)


@cache
def _preset(name: str, network: str | None) -> Cluster:
    return load_cluster(name, network=network)
