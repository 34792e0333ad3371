"""The matrix that `nvidia-smi topo -m` prints, as a cluster."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.cluster_warnings import warn
from laplacer.problem.hardware import (
    FAMILIES,
    KINDS,
    NVLINK_LATENCY,
    PCIE_BANDWIDTH,
    PCIE_LANES,
    PCIE_LATENCY,
)
from laplacer.problem.kinds import nearest_family, read_gpu_name
from laplacer.sources.gpu_names import device_entry
from laplacer.sources.pastes import LINK_CODE, PASTE_IT_ALL, Matrix, link_matrices, listed_gpus

SOCKET_BANDWIDTH = {3: 10e9, 4: 20e9, 5: 40e9}  # assumed, for the CPUs that go with each PCIe generation


class Topology(NamedTuple):
    codes: list[list[str]]  # between GPUs
    cpus: list[str]  # each GPU's CPU affinity, or "" if not given

    def among(self, gpus: Sequence[int]) -> "Topology":
        return Topology([[self.codes[a][b] for b in gpus] for a in gpus], [self.cpus[a] for a in gpus])


def topology_cluster(text: str, gpu: str | None, path: Path) -> Cluster:
    topology, listed = parse_topology(text, str(path)), listed_gpus(text)
    names = [gpu or listed.get(number, "") for number in range(len(topology.codes))]
    if not all(names):
        raise LaplacerError(
            "`nvidia-smi topo -m` does not say what kind the GPUs are. Add gpu=A100 (or V100, H100-PCIe, "
            "RTX4090, ...) where you name this file, or paste `nvidia-smi -L` into it too."
        )
    devices = [device_entry(one) for one in names]
    _check_nvlinks(topology, names)
    if gpu and (others := [name for name in listed.values() if _is_other_known_gpu(name, gpu)]):
        warn(str(path), [f"gpu = {gpu!r} replaces the {others[0]} listed there. Leave gpu out to use that."])
    if len(listed) > len(names):
        count = f"{len(listed)} GPUs are listed, but only the matrix's {len(names)} are used."
        warn(str(path), [f"{count} {PASTE_IT_ALL}"])
    generation = min(FAMILIES[str(nearest_family(one))].pcie_generation for one in names)
    return Cluster(devices, links=routes(topology, names, generation), name=path.stem)


def _is_other_known_gpu(name: str, other: str) -> bool:
    gpus = [read_gpu_name(name), read_gpu_name(other)]
    return len({(gpu.kind, gpu.figures.get("memory", KINDS[gpu.kind].memory)) for gpu in gpus if gpu}) > 1


def parse_topology(text: str, source: str = "nvidia-smi") -> Topology:
    """The one matrix of links in `text`. `source` starts a warning."""
    first, *others = link_matrices(text)
    topology = _read_matrix(first)
    for other in others:
        place, remedy = f"line {other.line}: a second matrix", "For several machines, write a cluster file."
        if _read_matrix(other) != topology:
            raise LaplacerError(f"{place} differs from that of line {first.line}. Keep one. {remedy}")
        warn(source, [f"{place} repeats the first, and adds no GPUs. {remedy}"])
    return topology


def _read_matrix(matrix: Matrix) -> Topology:
    count, rows = matrix.columns, list[tuple[int, list[str]]]()
    for number, (name, *cells) in matrix.rows:
        if name != f"GPU{len(rows)}":
            raise LaplacerError(f"line {number}: expected GPU{len(rows)}'s row, not {name}. {PASTE_IT_ALL}")
        rows.append((number, cells))
    if count > MAX_DEVICES:
        raise LaplacerError(f"{count} GPUs are past the limit of {MAX_DEVICES}. Plan a part of them.")
    if not count or len(rows) != count:
        raise LaplacerError(
            f"line {matrix.line}: the header names {count} GPUs, but {len(rows)} have a row. {PASTE_IT_ALL}"
        )
    for gpu, (number, cells) in enumerate(rows):
        for other, code in enumerate([*cells, *[""] * count][:count]):
            mirror = rows[other][1][gpu] if other < gpu else code
            if not (code == "X" if gpu == other else LINK_CODE.fullmatch(code) and code == mirror):
                expected = (
                    "X" if gpu == other else mirror if other < gpu else "NV#, PIX, PXB, PHB, NODE or SYS"
                )
                raise LaplacerError(
                    f"line {number}: GPU{gpu} to GPU{other} is {reprlib.repr(code)}, not {expected}. "
                    + PASTE_IT_ALL
                )
    cpus = [next((cell for cell in cells[count:] if cell[0].isdigit()), "") for _, cells in rows]
    return Topology([["SYS" if code == "SOC" else code for code in cells[:count]] for _, cells in rows], cpus)


def _nvlinks(codes: list[str]) -> list[int]:
    return [int(code[2:]) for code in codes if code.startswith("NV")]


def _check_nvlinks(topology: Topology, names: list[str]) -> None:
    for gpu, (codes, name) in enumerate(zip(topology.codes, names, strict=True)):
        if (links := max(_nvlinks(codes), default=0)) > (most := FAMILIES[str(nearest_family(name))].nvlinks):
            raise LaplacerError(
                f"GPU{gpu} shows NV{links}, but a {name} has {most} NVLinks. Check the GPU kind."
            )


def routes(
    topology: Topology, names: Sequence[str], generation: int, lanes: Sequence[int] = ()
) -> list[dict[str, Any]]:
    """The `links` of a cluster file for this topology.

    A real transfer may cross several shared links, but a pair of devices has only one here. So it gets the
    one that is most likely to be contended.
    `lanes` is the width of each GPU's PCIe link, if that is known. The narrower end sets a pair's rate.
    """
    codes, lanes = topology.codes, lanes or [PCIE_LANES] * len(names)
    switch = [min(b for b, code in enumerate(row) if code in ("X", "PIX", "PXB")) for row in codes]
    near = [min(b for b, code in enumerate(row) if code != "SYS") for row in codes]
    socket = [cpus or f"near GPU{first}" for cpus, first in zip(topology.cpus, near, strict=True)]
    found = []
    for sender, row in enumerate(codes):
        family, links = nearest_family(names[sender]), _nvlinks(row)
        # Behind an NVSwitch every peer shows all of a GPU's links, which adds up to more than it has.
        is_switched = len(links) > 1 and sum(links) > FAMILIES[family or "H100"].nvlinks
        nvlink = FAMILIES[family or "A100"].nvlink_bandwidth or FAMILIES["A100"].nvlink_bandwidth
        receivers: dict[tuple[float, float, str | bool], list[int]] = {}
        for receiver, code in enumerate(row):
            link: tuple[float, float, str | bool]
            pcie = PCIE_BANDWIDTH[generation] * min(lanes[sender], lanes[receiver]) / PCIE_LANES
            across_sockets = min(SOCKET_BANDWIDTH[generation], pcie)
            if code.startswith("NV"):
                bandwidth = int(code[2:]) * nvlink
                link = bandwidth, NVLINK_LATENCY, is_switched and f"NVLinks of GPU{sender}"
            elif code == "SYS" and socket[sender] != socket[receiver]:
                link = across_sockets, PCIE_LATENCY, f"CPUs {socket[sender]} to {socket[receiver]}"
            else:
                bandwidth = across_sockets if code == "SYS" else pcie
                link = (
                    bandwidth,
                    PCIE_LATENCY,
                    code not in ("PIX", "PXB") and f"uplink of GPU{switch[sender]}",
                )
            if receiver != sender:
                receivers.setdefault(link, []).append(receiver)
        found += [
            {
                "from": sender,
                "to": to,
                "bandwidth": rate,
                "latency": delay,
                "shared": shared,
                "both_ways": False,
            }
            for (rate, delay, shared), to in receivers.items()
        ]
    return found
