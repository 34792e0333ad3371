"""Show the names that graph=, cluster=, placer=, cost_model= and experiment= take.

laplacer list
laplacer list what=placers --config-dir my_configs
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from hydra.core.global_hydra import GlobalHydra

from laplacer.cli.hydra_internals import config_named
from laplacer.cli.schema import key
from laplacer.cli.targets import locate
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError, suggest
from laplacer.problem.hardware import KINDS, PRESETS
from laplacer.problem.units import format_bytes
from laplacer.sources import bundled_graphs, load_cluster, load_graph

Rows = Iterator[tuple[str, str]]


@dataclass
class Config:
    what: str | None = key("only graphs, clusters, placers, cost_models or experiments", None)


def _graphs() -> Rows:
    for name in bundled_graphs():
        graph = load_graph(name)
        mode = "training" if graph.backward.any() else "inference"
        weights = format_bytes(graph.weight_bytes.sum())
        yield name, f"{graph.num_ops:,} ops, {mode} at batch {graph.batch_size}, {weights} of weights"


def _clusters() -> Rows:
    for name in PRESETS:
        cluster = load_cluster(name)
        kinds = Counter(f"{device.kind} ({format_bytes(device.memory)})" for device in cluster.devices)
        devices = " + ".join(f"{count} x {kind}" for kind, count in kinds.items())
        yield name, f"{devices}, slowest link {cluster.bandwidth.min() / 1e9:.0f} GB/s"
    yield "<count>x<kind>", f"any count of {', '.join(KINDS)}"


def _group(name: str) -> Rows:
    for choice in GlobalHydra.instance().config_loader().get_group_options(name):
        node = config_named(name, choice)
        about = inspect.getdoc(locate(node["_target_"], name)) if "_target_" in node else node.get("about")
        yield choice, " ".join((about or "").split("\n\n")[0].split())


_SECTIONS: dict[str, Callable[[], Rows]] = {
    "graphs": _graphs,
    "clusters": _clusters,
    **{f"{name}s": partial(_group, name) for name in ("placer", "cost_model", "experiment")},
}


def run(config: Config) -> None:
    if config.what not in (None, *_SECTIONS):
        raise LaplacerError(
            f"what = {config.what!r} cannot be listed. {suggest(str(config.what), _SECTIONS)}"
        )
    for title, rows in _SECTIONS.items():
        if config.what in (None, title):
            show(title, *(f"  {name:<16} {about}" for name, about in rows()), "")
