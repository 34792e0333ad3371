"""Time a model's ops and the copies between devices on this machine.

  laplacer profile graph=hf:openai-community/gpt2 device=cuda:0 out=out/gpt2
  laplacer place graph=out/gpt2/graph.json.gz cluster=4xV100-pcie
  laplacer profile fit=true out=out/mine

Writes OUT/graph.json.gz with the measured times, and OUT/link.yaml, a cluster file's `link` entry.
With fit=true it times a few kernels and writes OUT/cluster.yaml, which then serves for any model.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.progress import track

from laplacer.cli.folders import OutputFolder
from laplacer.cli.schema import GraphKeys, key
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.files import write_atomic
from laplacer.problem.units import format_seconds
from laplacer.sources.graphs import load_example
from laplacer.sources.options import Options

if TYPE_CHECKING:
    import torch

_GRAPH_FILE, _CLUSTER_FILE, _LINK_FILE = "graph.json.gz", "cluster.yaml", "link.yaml"
_USED_AS = {"graph": _GRAPH_FILE, "cluster": _CLUSTER_FILE}


@dataclass
class Config(GraphKeys):
    graph: str | None = key("a bundled name, hf:<model id> or <module>:<factory>", None)  # type: ignore[assignment]
    device: str | None = key("where ops are timed; the first GPU if there is one, else cpu", None)
    peer: str | None = key("where copies go; the next GPU, or else the host or a second core", None)
    kind: str | None = key("use the times only for a cluster's devices of this kind", None)
    repeats: int = key("timed runs of each distinct op; the median counts", 5)
    out: str = key(f"the folder for {_GRAPH_FILE}, {_CLUSTER_FILE} and {_LINK_FILE}", "out")
    fit: bool = key(
        f"fit the device's rates and the host's speed into {_CLUSTER_FILE}; needs no graph", False
    )


def run(config: Config) -> None:
    import torch

    from laplacer.runtime.devices import parse_device
    from laplacer.runtime.links import measure_link

    if config.graph is None and not config.fit:
        raise LaplacerError(
            "graph is missing. Add graph=<model> to time its ops, or fit=true to fit the device."
        )
    if config.graph is None and (unused := Options(**config.graph_options()).given()):
        raise LaplacerError(
            f"{next(iter(unused))} has no use without a graph. Add graph=<model>, or drop it."
        )
    files = (*[_GRAPH_FILE] * bool(config.graph), *[_CLUSTER_FILE] * config.fit, _LINK_FILE)
    out = OutputFolder(config.out, files)
    gpus = torch.cuda.device_count()
    device = parse_device(config.device or ("cuda:0" if gpus else "cpu"))
    if device.type == "cuda":
        peer = config.peer or (f"cuda:{(device.index + 1) % gpus}" if gpus > 1 else "cpu")
    else:
        peer = config.peer or f"cpu:{(device.index or 0) + 1}"
    measured = measure_link(device, peer, repeats=config.repeats)
    link = {
        "bandwidth": f"{measured['bandwidth'] / 1e9:.3g} GB/s",
        "latency": f"{measured['latency'] * 1e6:.1f} us",
    }
    entry = f"link: {{bandwidth: {link['bandwidth']}, latency: {link['latency']}}}"
    graph, of_graph = _timed_graph(config, device, parse_device(peer)) if config.graph else (None, [])
    cluster, of_cluster = _fitted_cluster(config, device, link) if config.fit else (None, [])

    def write(folder: Path) -> None:
        if graph:
            graph.save(folder / _GRAPH_FILE)
        if cluster:
            cluster.save(folder / _CLUSTER_FILE)
        write_atomic(folder / _LINK_FILE, f"{entry}\n")

    with out:
        out.save(write, files)
    keys = [f"{name}={out.path / file}" for name, file in _USED_AS.items() if file in files]
    show(
        *of_graph,
        *of_cluster,
        f"  copies  between {device} and {peer}, {entry}",
        "",
        f"Wrote {' and '.join(str(out.path / file) for file in files)}.",
        f"Give `laplacer place` {' '.join(keys)}",
    )


def _timed_graph(config: Config, device: "torch.device", peer: "torch.device") -> tuple[Graph, list[str]]:
    """The graph with measured times, and the lines that describe it."""
    from laplacer.runtime.profiling import with_measured_times

    traced = load_example(str(config.graph), Options(**config.graph_options())).trace()
    console = Console(stderr=True)
    bar = partial(
        track, description="Timing ops", console=console, transient=True, disable=not console.is_terminal
    )
    on_cores = device.type == peer.type == "cpu"  # which slow each other down
    graph = with_measured_times(
        *traced, [device, peer] if on_cores else device, config.kind, config.repeats, bar
    )
    facts = graph.info["profile"]
    total = np.nansum(graph.kind_seconds[config.kind] if config.kind else graph.seconds)
    return graph, [
        f"{graph.name} on {facts['device']} (measured)",
        f"  ops     {graph.num_ops:,} ({facts['distinct_ops']:,} distinct), {format_seconds(total)} in all",
    ]


def _fitted_cluster(
    config: Config, device: "torch.device", link: dict[str, str]
) -> tuple[Cluster, list[str]]:
    """A cluster of this machine's devices that have this one's name, and the lines that describe it."""
    import torch

    from laplacer.fidelity.probes import fitted_device
    from laplacer.runtime.profiling import device_name

    entry, error = fitted_device(device, config.kind, config.repeats)
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    count = max(names.count(device_name(device)), 1)
    cluster = Cluster(
        [{"count": count, **entry}], link if count > 1 else None, name=f"{count}x {entry['kind']}"
    )
    return cluster, [f"{cluster.name} (fitted)", f"  kernels off by {error:.0%} on average after the fit"]
