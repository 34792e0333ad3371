"""The problems that a policy is pretrained on: seeded graphs, each on a seeded cluster."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.hardware import PRESETS
from laplacer.sources import load_cluster, load_graph
from laplacer.sources.generators import generate_graph

_TRACED_SHARE, _PIPELINED_SHARE, _TIGHT_SHARE = 0.15, 0.08, 0.3


@cache
def training_graph(source: str) -> Graph:
    graph = load_graph(source)
    if (graph.seconds == 0).all():
        raise LaplacerError(f"{source}: every op takes no time, so there is nothing to learn. Leave it out.")
    return graph


def draw_problem(seed: Sequence[int], families: Sequence[str], graphs: Sequence[str]) -> Simulator:
    """2 to 16 devices, some unequal or sharing links; some problems are pipelined or short of memory."""
    rng = np.random.default_rng(seed)
    microbatches = int(rng.choice([2, 4, 8])) if rng.random() < _PIPELINED_SHARE else 1
    if graphs and (not families or rng.random() < _TRACED_SHARE):
        graph, cluster = training_graph(str(rng.choice(graphs))), load_cluster(str(rng.choice(list(PRESETS))))
        microbatches = int(np.gcd(min(microbatches, 2), graph.batch_size or 2))
    else:
        layers = int(rng.integers(40, 250) / microbatches**0.5)
        graph = generate_graph(
            str(rng.choice(families)), layers, int(rng.integers(2**31)), rng.random() < 0.8
        )
        cluster = _draw_cluster(graph, rng)
    needed = Simulator(graph, cluster).peak_memory(np.zeros((1, graph.num_groups), int)).max()
    share = (
        rng.uniform(1.25, 2.5) / cluster.num_devices if rng.random() < _TIGHT_SHARE else rng.uniform(1.2, 10)
    )
    _, largest_group = evaluator_of(Simulator(graph, cluster)).least_memory()
    memory = max(share * needed, 2 * largest_group.max(), 1)
    return Simulator(graph, cluster.with_memory(memory), microbatches)


def _draw_cluster(graph: Graph, rng: np.random.Generator) -> Cluster:
    """A mean tensor takes from a twentieth of a mean op's time to five times it to cross a link."""
    count, unequal = int(rng.choice([2, 3, 4, 4, 4, 6, 8, 8, 16])), rng.random() < 0.25
    hosts = 2 if count > 3 and rng.random() < 0.35 else 1
    seconds = graph.seconds.mean()
    bandwidth = graph.tensor_bytes.mean() / seconds / np.exp(rng.uniform(np.log(0.05), np.log(5)))
    link: Mapping[str, Any] = {"bandwidth": bandwidth, "latency": seconds * 10 ** rng.uniform(-2.5, -0.5)}
    devices = [
        {
            "memory": 1,
            "speed": rng.choice([0.5, 1, 2]) if unequal else 1,
            "host": f"h{device * hosts // count}",
        }
        for device in range(count)
    ]
    return Cluster(devices, link, network={**link, "bandwidth": bandwidth / rng.choice([1, 1, 4, 10])})
