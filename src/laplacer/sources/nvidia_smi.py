"""The matrix that `nvidia-smi topo -m` prints, as a cluster."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.hardware import NVLINK_BANDWIDTH, NVLINK_LATENCY, PCIE_BANDWIDTH, PCIE_LATENCY
from laplacer.sources.gpu_names import PORTS, device_entry, family_of

SOCKET_BANDWIDTH = {3: 10e9, 4: 20e9, 5: 40e9}  # assumed, for the CPUs that go with each PCIe generation
_STYLE = re.compile(r"\x1b?\[\d{1,3}m")  # the header is underlined; pasting may drop the escape byte
_GPU = re.compile(r"GPU\d+")
_CODE = re.compile(r"NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS|SOC")
_LISTED = re.compile(r"^[ \t]*GPU (\d+): (.+) \(UUID", re.MULTILINE)  # a line of `nvidia-smi -L`
_PASTE = "Paste the whole output of `nvidia-smi topo -m`."


class Topology(NamedTuple):
    codes: list[list[str]]  # between GPUs
    cpus: list[str]  # each GPU's CPU affinity, or "" if not given

    def among(self, gpus: Sequence[int]) -> "Topology":
        return Topology([[self.codes[a][b] for b in gpus] for a in gpus], [self.cpus[a] for a in gpus])


def is_topology(text: str) -> bool:
    return bool(re.search(r"^[ \t]*GPU\d+[^\S\n]", _STYLE.sub("", text), re.MULTILINE))


def topology_cluster(text: str, gpu: str | None, name: str) -> Cluster:
    topology, listed = parse_topology(text), dict(_LISTED.findall(text))
    names = [gpu or listed.get(str(number), "") for number in range(len(topology.codes))]
    if not all(names):
        raise LaplacerError(
            "`nvidia-smi topo -m` does not say what kind the GPUs are. Add gpu=A100 (or V100, H100-PCIe, "
            "RTX4090, ...) where you name this file, or paste `nvidia-smi -L` into it too."
        )
    devices = [device_entry(one) for one in names]
    _check_nvlinks(topology, names)
    generation = min(PORTS[str(family_of(one))].pcie_generation for one in names)
    return Cluster(devices, links=routes(topology, names, generation), name=name)


def parse_topology(text: str) -> Topology:
    """Rows are split at any white space. Network cards, the legend and other lines are passed over."""
    rows, count = list[tuple[int, list[str]]](), 0
    for number, line in enumerate(_STYLE.sub("", text).splitlines(), 1):
        cells = line.upper().split()
        if not cells or not _GPU.fullmatch(cells[0]):
            continue
        if count or "X" in cells:
            if cells[0] != f"GPU{len(rows)}":
                raise LaplacerError(f"line {number}: expected GPU{len(rows)}'s row, not {cells[0]}. {_PASTE}")
            rows.append((number, cells[1:]))
        else:
            count = sum(bool(_GPU.fullmatch(cell)) for cell in cells)
    if count > MAX_DEVICES:
        raise LaplacerError(f"{count} GPUs are past the limit of {MAX_DEVICES}. Plan a part of them.")
    if not count or len(rows) != count:
        raise LaplacerError(f"the header names {count} GPUs, but {len(rows)} have a row. {_PASTE}")
    for gpu, (number, cells) in enumerate(rows):
        for other, code in enumerate([*cells, *[""] * count][:count]):
            mirror = rows[other][1][gpu] if other < gpu else code
            if not (code == "X" if gpu == other else _CODE.fullmatch(code) and code == mirror):
                expected = (
                    "X" if gpu == other else mirror if other < gpu else "NV#, PIX, PXB, PHB, NODE or SYS"
                )
                raise LaplacerError(
                    f"line {number}: GPU{gpu} to GPU{other} is {reprlib.repr(code)}, not {expected}. {_PASTE}"
                )
    cpus = [next((cell for cell in cells[count:] if cell[0].isdigit()), "") for _, cells in rows]
    return Topology([["SYS" if code == "SOC" else code for code in cells[:count]] for _, cells in rows], cpus)


def _nvlinks(codes: list[str]) -> list[int]:
    return [int(code[2:]) for code in codes if code.startswith("NV")]


def _check_nvlinks(topology: Topology, names: list[str]) -> None:
    for gpu, (codes, name) in enumerate(zip(topology.codes, names, strict=True)):
        if (links := max(_nvlinks(codes), default=0)) > (most := PORTS[str(family_of(name))].nvlinks):
            raise LaplacerError(
                f"GPU{gpu} shows NV{links}, but a {name} has {most} NVLinks. Check the GPU kind."
            )


def routes(topology: Topology, names: Sequence[str], generation: int) -> list[dict[str, Any]]:
    """A cluster file's `links`. A pair has one link, so it shares the one most likely to be contended."""
    codes, pcie = topology.codes, PCIE_BANDWIDTH[generation]
    switch = [min(b for b, code in enumerate(row) if code in ("X", "PIX", "PXB")) for row in codes]
    near = [min(b for b, code in enumerate(row) if code != "SYS") for row in codes]
    socket = [cpus or f"near GPU{first}" for cpus, first in zip(topology.cpus, near, strict=True)]
    found = []
    for sender, row in enumerate(codes):
        family, links = family_of(names[sender]), _nvlinks(row)
        # Behind an NVSwitch every peer shows all of a GPU's links, which adds up to more than it has.
        is_switched = len(links) > 1 and sum(links) > PORTS[family or "H100"].nvlinks
        receivers: dict[tuple[float, float, str | bool], list[int]] = {}
        for receiver, code in enumerate(row):
            link: tuple[float, float, str | bool]
            if code.startswith("NV"):
                bandwidth = int(code[2:]) * NVLINK_BANDWIDTH.get(str(family), NVLINK_BANDWIDTH["A100"])
                link = bandwidth, NVLINK_LATENCY, is_switched and f"NVLinks of GPU{sender}"
            elif code == "SYS" and socket[sender] != socket[receiver]:
                link = (
                    SOCKET_BANDWIDTH[generation],
                    PCIE_LATENCY,
                    f"CPUs {socket[sender]} to {socket[receiver]}",
                )
            else:
                bandwidth = SOCKET_BANDWIDTH[generation] if code == "SYS" else pcie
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
