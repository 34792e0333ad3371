"""How the presets are wired: any number of equal GPUs, as the content of a cluster file."""

from collections.abc import Iterator, Sequence
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.hardware import (
    CARD_HOST_NETWORK,
    KINDS,
    NETWORK_BANDWIDTH,
    NETWORK_LATENCY,
    NVLINK_LATENCY,
    PCIE_BANDWIDTH,
    PCIE_LATENCY,
    PCIE_SIGNALLING,
    Datasheet,
)
from laplacer.problem.kinds import KnownGpu

HOST_SIZE = 8
_BOARD_SIZE = 4
_FAMILIES_WITH_BOARDS = ("V100", "A100", "H100")  # four of these come on one board, without a switch
# The NVLinks between each pair of GPUs in a DGX-1.
_CUBE = ("01122000", "10210200", "12020010", "21200001", "20000112", "02001021", "00101202", "00012120")

Content = dict[str, Any]


def equal_gpus(gpu: KnownGpu, count: int, use_nvlink: bool, network: float | None) -> Content:
    """`count` GPUs in hosts of eight, the last one perhaps not full. `network` is a host's bytes/s."""
    sheet = KINDS[gpu.kind]
    if use_nvlink and not sheet.nvlinks:
        raise LaplacerError(f"{gpu.kind} has no NVLink. Use {count}x{gpu.kind}-pcie.")
    wiring = _wiring(gpu, count) if use_nvlink else ""
    hosts = [range(first, min(first + HOST_SIZE, count)) for first in range(0, count, HOST_SIZE)]
    content: Content = {
        "devices": [
            {"count": len(own), "host": f"host{n}", **gpu.device_entry()} for n, own in enumerate(hosts)
        ]
    }
    if wiring == "mesh":
        content["link"] = _nvlink(sheet, sheet.nvlinks // _mesh_peers(sheet, count))
    elif wiring != "switch":
        content["link"] = _pcie(sheet.pcie_generation)
    content["links"] = [route for own in hosts for route in _routes(sheet, wiring, own)]
    if len(hosts) > 1:
        usual = sheet.network_bandwidth if wiring in ("switch", "mesh", "cube") else CARD_HOST_NETWORK
        content["network"] = _network(sheet, network or usual, HOST_SIZE)
    return content


def mixed_pcie() -> Content:
    devices = [{"kind": kind} for kind in ("A100-PCIe", "A100-PCIe", "V100-PCIe", "V100-PCIe")]
    return {"devices": devices, "link": _pcie(3), "links": list(_uplinks(range(4), 3))}


def two_hosts(network: float | None) -> Content:
    sheet = KINDS["A100"]
    return {
        "devices": [{"count": 4, "kind": "A100", "host": f"host{host}"} for host in range(2)],
        "links": [route for own in (range(4), range(4, 8)) for route in _routes(sheet, "switch", own)],
        "network": _network(sheet, network or NETWORK_BANDWIDTH, 4),
    }


def _wiring(gpu: KnownGpu, count: int) -> str:
    wiring = KINDS[gpu.kind].nvlink_wiring
    if gpu.is_pcie or wiring == "bridge":
        return "bridge"
    is_board = count == _BOARD_SIZE or (count < _BOARD_SIZE and wiring == "cube")
    return "mesh" if is_board and gpu.family in _FAMILIES_WITH_BOARDS else wiring


def _mesh_peers(sheet: Datasheet, count: int) -> int:
    """How many peers a GPU's NVLinks are divided among. A board's wiring is fixed, even if it is not full."""
    has_small_board = count <= _BOARD_SIZE and sheet.nvlinks % (_BOARD_SIZE - 1) == 0
    return (_BOARD_SIZE if has_small_board else HOST_SIZE) - 1


def _routes(sheet: Datasheet, wiring: str, host: range) -> Iterator[Content]:
    """The entries of `links` for the devices of one host."""
    if wiring == "switch":  # any pair talks at full rate, but a device's sends share its own links
        for device in host if len(host) > 1 else ():
            yield _shared(
                [device], [other for other in host if other != device], _nvlink(sheet, sheet.nvlinks)
            )
    elif wiring != "mesh":
        yield from _uplinks(host, sheet.pcie_generation)
    if wiring == "bridge":
        for first in host[:-1:2]:
            yield {"from": first, "to": first + 1, **_nvlink(sheet, sheet.nvlinks)}
    elif wiring == "cube":
        for a, sender in enumerate(host):
            for b, receiver in enumerate(host[:a]):
                if links := int(_CUBE[a][b]):
                    yield {"from": sender, "to": receiver, **_nvlink(sheet, links)}


def _uplinks(host: range, generation: int) -> Iterator[Content]:
    """Two devices under each PCIe switch. All that leaves a switch shares its uplink."""
    for first in range(0, len(host), 2) if len(host) > 2 else ():
        pair = host[first : first + 2]
        yield _shared(pair, [other for other in host if other not in pair], _pcie(generation))


def _network(sheet: Datasheet, total: float, devices: int) -> Content:
    """A device sends no faster than its PCIe link, so a fast network is several cards."""
    most, cards = PCIE_SIGNALLING[sheet.pcie_generation], 1
    while total / cards > most and cards < devices:
        cards *= 2
    return {"bandwidth": min(total, cards * most), "latency": NETWORK_LATENCY, "cards": cards}


def _shared(senders: Sequence[int], receivers: list[int], link: Content) -> Content:
    return {"from": list(senders), "to": receivers, "shared": True, "both_ways": False, **link}


def _nvlink(sheet: Datasheet, links: int) -> Content:
    return {"bandwidth": links * sheet.nvlink_bandwidth, "latency": NVLINK_LATENCY}


def _pcie(generation: int) -> Content:
    return {"bandwidth": PCIE_BANDWIDTH[generation], "latency": PCIE_LATENCY}
