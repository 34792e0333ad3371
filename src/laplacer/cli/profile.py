"""Time a model's ops and the copies between devices on this machine.

  laplacer profile graph=hf:openai-community/gpt2 device=cuda:0 out=out/gpt2
  laplacer place graph=out/gpt2/graph.json.gz cluster=4xV100-pcie

Writes OUT/graph.json.gz with the measured times, and OUT/link.yaml, a cluster file's `link` entry.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from laplacer.cli.folders import OutputFolder
from laplacer.cli.schema import GraphKeys, key
from laplacer.cli.terminal import show
from laplacer.problem.files import write_atomic
from laplacer.problem.units import format_seconds
from laplacer.sources.graphs import load_example
from laplacer.sources.options import Options

_FILES = _GRAPH_FILE, _LINK_FILE = "graph.json.gz", "link.yaml"


@dataclass
class Config(GraphKeys):
    graph: str = key("a bundled name, hf:<model id> or <module>:<factory>")
    device: str | None = key("where ops are timed; the first GPU if there is one, else cpu", None)
    peer: str | None = key("where copies go; the next GPU, or else the host or a second core", None)
    kind: str | None = key("use the times only for a cluster's devices of this kind", None)
    repeats: int = key("timed runs of each distinct op; the median counts", 5)
    out: str = key(f"the folder for {_GRAPH_FILE} and {_LINK_FILE}", "out")


def run(config: Config) -> None:
    import torch

    from laplacer.runtime.devices import parse_device
    from laplacer.runtime.links import measure_link
    from laplacer.runtime.profiling import with_measured_times

    out = OutputFolder(config.out, _FILES)
    gpus = torch.cuda.device_count()
    device = parse_device(config.device or ("cuda:0" if gpus else "cpu"))
    if device.type == "cuda":
        peer = config.peer or (f"cuda:{(device.index + 1) % gpus}" if gpus > 1 else "cpu")
    else:
        peer = config.peer or f"cpu:{(device.index or 0) + 1}"
    link = measure_link(device, peer, repeats=config.repeats)
    traced = load_example(config.graph, Options(**config.graph_options())).trace()
    console = Console(stderr=True)
    bar = partial(
        track, description="Timing ops", console=console, transient=True, disable=not console.is_terminal
    )
    on_cores = device.type == parse_device(peer).type == "cpu"  # which slow each other down
    graph = with_measured_times(
        *traced, [device, peer] if on_cores else device, config.kind, config.repeats, bar
    )
    entry = (
        f"link: {{bandwidth: {link['bandwidth'] / 1e9:.3g} GB/s, latency: {link['latency'] * 1e6:.1f} us}}"
    )

    def write(folder: Path) -> None:
        graph.save(folder / _GRAPH_FILE)
        write_atomic(folder / _LINK_FILE, f"{entry}\n")

    with out:
        out.save(write, _FILES)
    facts = graph.info["profile"]
    total = np.nansum(graph.kind_seconds[config.kind] if config.kind else graph.seconds)
    show(
        f"{graph.name} on {facts['device']} (measured)",
        f"  ops     {graph.num_ops:,} ({facts['distinct_ops']:,} distinct), {format_seconds(total)} in all",
        f"  copies  between {device} and {peer}, {entry}",
        "",
        f"Wrote {out.path / _GRAPH_FILE} and {out.path / _LINK_FILE}. "
        "Give the first to `laplacer place` as graph=.",
    )
