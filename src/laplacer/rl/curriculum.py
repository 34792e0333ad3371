"""The problems that a policy is pretrained on: seeded graphs, each on a seeded cluster."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.graph import read_graph
from laplacer.problem.hardware import PRESETS
from laplacer.rl.training_settings import TrainingSettings
from laplacer.sources import load_cluster, load_graph
from laplacer.sources.architectures import ARCHITECTURES, trace_architecture
from laplacer.sources.generators import FAMILIES, generate_graph

TRAINING, VALIDATION = range(2)  # independent streams of random numbers
_BUNDLED_SHARE, _PIPELINED_SHARE, _TIGHT_SHARE = 0.15, 0.08, 0.3
_ARCHITECTURE_SHARE, _PIPELINED_ARCHITECTURES = 0.8, 0.15
_PROBLEMS_PER_VARIANT = 150  # so many training problems buy a trace of each family
_GRAPH_SEEDS = 2**31  # training graphs have seeds below this, and validation graphs from it on
_VALIDATION_VARIANTS = 2
_MOST_OPS = 6000  # with micro-batches
_ROOM, _DRAWS = 0.85, 4  # a problem is drawn again if its bound is above this share of one device's time
_PRESET_KINDS = (
    *("V100-pcie", "V100-nvlink") * 2,
    *("T4", "L4", "RTX3090", "A100-pcie", "A100-nvlink", "H100-pcie"),
)
_BARE_KINDS = ("TITAN-Xp", "T4", "V100", "RTX3090", "A100")


class Curriculum:
    """The problems of one training run. What is slow to make is kept in `folder`, for resuming."""

    def __init__(self, settings: TrainingSettings, folder: Path) -> None:
        self.settings, self._folder, self._graphs = settings, folder / version("laplacer"), dict[str, Graph]()

    def problem(self, stream: int, number: int) -> Simulator:
        """A validation problem follows from its number and the families alone. No run trains on its graph."""
        settings = self.settings
        if stream == VALIDATION:
            trace = partial(self._traced, range(_GRAPH_SEEDS, _GRAPH_SEEDS + _VALIDATION_VARIANTS))
            families = sorted(set(settings.families or FAMILIES))
            return draw_problem((0, stream, number), families, (), trace, _GRAPH_SEEDS)
        trace = partial(self._traced, range(-(-settings.problems // _PROBLEMS_PER_VARIANT)))
        return draw_problem((settings.seed, stream, number), settings.families, settings.graphs, trace)

    def kept(self, name: str) -> Path:
        """A file for something that follows from the problems, and is of no use for other ones."""
        settings = self.settings
        fingerprints = [training_graph(source).fingerprint for source in settings.graphs]
        key = repr((settings.seed, settings.problems, tuple(settings.families), fingerprints))
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:12] / name

    def _traced(self, seeds: range, family: str, draw: int) -> Graph:
        name = f"{family}-{(seed := seeds[draw % len(seeds)])}"
        if name not in self._graphs:
            path = self._folder / f"{name}.json.gz"
            with suppress(LaplacerError):
                self._graphs[name] = read_graph(path)
        if name not in self._graphs:
            self._graphs[name] = trace_architecture(family, seed)
            self._graphs[name].save(path)
        return self._graphs[name]


@cache
def training_graph(source: str) -> Graph:
    graph = load_graph(source)
    if (graph.seconds == 0).all():
        raise LaplacerError(f"{source}: every op takes no time, so there is nothing to learn. Leave it out.")
    return graph


def draw_problem(
    seed: Sequence[int],
    families: Sequence[str],
    graphs: Sequence[str],
    trace: Callable[[str, int], Graph] = trace_architecture,
    first_graph_seed: int = 0,
) -> Simulator:
    """2 to 16 devices, some unequal or sharing links; some problems are pipelined or short of memory."""
    rng = np.random.default_rng(seed)
    traced = [family for family in families if family in ARCHITECTURES]
    generated = [family for family in families if family not in ARCHITECTURES]
    if traced and (not (generated or graphs) or rng.random() < _ARCHITECTURE_SHARE):
        return _traced_problem(traced, trace, rng)
    microbatches = int(rng.choice([2, 4, 8])) if rng.random() < _PIPELINED_SHARE else 1
    if graphs and (not generated or rng.random() < _BUNDLED_SHARE):
        graph, cluster = training_graph(str(rng.choice(graphs))), load_cluster(str(rng.choice(list(PRESETS))))
        microbatches = int(np.gcd(min(microbatches, 2), graph.batch_size or 2))
    else:
        layers = int(rng.integers(40, 250) / microbatches**0.5)
        family, graph_seed = str(rng.choice(generated)), first_graph_seed + int(rng.integers(_GRAPH_SEEDS))
        graph = generate_graph(family, layers, graph_seed, rng.random() < 0.8)
        cluster = _draw_cluster(graph, rng)
    return _with_memory(graph, cluster, microbatches, rng)


def _traced_problem(
    families: Sequence[str], trace: Callable[[str, int], Graph], rng: np.random.Generator
) -> Simulator:
    """A problem that one device nearly solves, as when the host is the limit, has little to teach."""
    for _ in range(_DRAWS):
        graph = trace(str(rng.choice(families)), int(rng.integers(2**31)))
        counts = [count for count in (2, 4, 8) if count * graph.num_ops <= _MOST_OPS]
        microbatches = int(rng.choice(counts)) if counts and rng.random() < _PIPELINED_ARCHITECTURES else 1
        model = _with_memory(graph, _draw_gpus(rng), microbatches, rng)
        if model.lower_bound() < _ROOM * evaluator_of(model).single_device_time():
            break
    return model


def _with_memory(graph: Graph, cluster: Cluster, microbatches: int, rng: np.random.Generator) -> Simulator:
    whole = evaluator_of(Simulator(graph, cluster))
    needed = whole.peaks_of(np.zeros(graph.num_groups, int)).max()
    share = (
        rng.uniform(1.25, 2.5) / cluster.num_devices if rng.random() < _TIGHT_SHARE else rng.uniform(1.2, 10)
    )
    memory = max(share * needed, 2 * whole.least_memory()[1].max(), 1)
    return Simulator(graph, cluster.with_memory(memory), microbatches)


def _draw_gpus(rng: np.random.Generator) -> Cluster:
    """Real machines; or GPUs on links of any rate, with no time for the host, as in a measured profile."""
    count, roll = int(rng.choice([2, 3, 4, 4, 4, 4, 6, 8, 8])), rng.random()
    if roll < 0.35:
        devices = [{"kind": str(rng.choice(_BARE_KINDS)), "count": count, "host_overhead": 0}]
        return Cluster(devices, {"bandwidth": 10 ** rng.uniform(9.6, 11), "latency": 1e-5})
    if roll < 0.45:
        return load_cluster(str(rng.choice(["mixed-pcie", "two-host"])))
    cluster = load_cluster(f"{count}x{rng.choice(_PRESET_KINDS)}")
    return cluster.with_processes("per_device") if rng.random() < 0.3 else cluster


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
