"""Seeded synthetic networks, in several families, for training policies and for scaling studies."""

from collections.abc import Callable

import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph, GraphBuilder

_ADAM_COPIES = 4


class _Network:
    """Layers and their inputs. A layer is heavy, like a convolution, or light, like an activation."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.spread, self.size = rng, rng.uniform(0.2, 1.0), 1e7
        self.light_cost, self.unit_length = rng.uniform(0.03, 0.5), int(rng.integers(1, 4))
        self.inputs: list[list[int]] = [[]]
        self.seconds, self.sizes, self.weights = [0.0], [self.size], [0.0]

    def layer(self, inputs: list[int], heavy: bool, size: float) -> int:
        self.inputs.append(sorted(set(inputs)))
        scale = self.rng.lognormal(0, self.spread) if heavy else self.light_cost * size / 1e7
        self.seconds.append(1e-3 * scale * self.rng.uniform(0.8, 1.2))
        self.sizes.append(round(size))
        self.weights.append(round(heavy * 1e6 * self.rng.lognormal(0, 1) * 1e7 / self.size))
        return len(self.inputs) - 1

    def branch(self, source: int, units: int, width: float = 1.0) -> int:
        for _ in range(units):
            size = self.size * width * self.rng.choice([0.5, 1, 1, 2])
            for layer in range(self.unit_length):
                source = self.layer([source], layer == 0, size)
        return source

    def join(self, sources: list[int]) -> int:
        return self.layer(sources, False, self.size)

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))


def _branches(network: _Network, source: int) -> int:
    count = network.between(2, 7)
    return network.join([network.branch(source, network.between(1, 5), 1.5 / count) for _ in range(count)])


def _residual(network: _Network, source: int) -> int:
    return network.join(
        [network.branch(source, network.between(2, 3)), network.branch(source, network.between(0, 1))]
    )


def _towers(network: _Network, source: int) -> int:
    depth = network.between(3, 12)
    return network.join(
        [network.branch(source, depth + network.between(0, 3)) for _ in range(network.between(2, 6))]
    )


def _nested(network: _Network, source: int, depth: int = 3) -> int:
    if not depth or network.rng.random() < 0.15:
        return network.branch(source, network.between(1, 3))
    if network.rng.random() < 0.35:
        return _nested(network, _nested(network, source, depth - 1), depth - 1)
    return network.join([_nested(network, source, depth - 1) for _ in range(network.between(2, 3))])


def _random_wiring(network: _Network, source: int) -> int:
    nodes, unread, reach = [source], set[int](), network.between(3, 16)
    for _ in range(network.between(8, 32)):
        inputs = network.rng.choice(nodes[-reach:], network.between(1, 2)).tolist()
        merged = network.join(inputs) if len(set(inputs)) > 1 else inputs[0]
        nodes.append(network.branch(merged, network.between(1, 3)))
        unread = unread - set(inputs) | {nodes[-1]}
    return network.join(sorted(unread))


def _layered(network: _Network, source: int) -> int:
    row, width = [source], network.between(2, 12)
    for _ in range(network.between(3, 8)):
        picks = [
            [row[slot % len(row)], *network.rng.choice(row, network.between(0, 2))] for slot in range(width)
        ]
        row = [network.layer([int(pick) for pick in inputs], True, network.size) for inputs in picks]
    return network.join(row)


def _long_skips(network: _Network, source: int) -> int:
    skips = []
    for _ in range(network.between(2, 5)):
        source = network.branch(source, 2)
        skips.append(network.branch(source, network.between(0, 2)))
    for skip in reversed(skips):
        source = network.branch(network.join([source, skip]), 2)
    return source


FAMILIES: dict[str, Callable[[_Network, int], int]] = {
    "branches": _branches,
    "residual": _residual,
    "towers": _towers,
    "nested": _nested,
    "random_wiring": _random_wiring,
    "layered": _layered,
    "long_skips": _long_skips,
}


def generate_graph(family: str, layers: int, seed: int = 0, training: bool = True) -> Graph:
    """Blocks of one family in a row, until there are at least `layers` layers. Times are about 1 ms."""
    if family not in FAMILIES:
        raise LaplacerError(f"there is no graph family {family!r}. {suggest(family, FAMILIES)}")
    network, last = _Network(np.random.default_rng(seed)), 0
    shrinkage = network.rng.uniform(0, 2)
    while len(network.inputs) < layers:
        network.size = 1e7 * np.exp(shrinkage * (0.5 - len(network.inputs) / layers))
        last = FAMILIES[family](network, last)
    return _build(network, training).build(name=f"{family}-{layers}-{seed}")


def _build(network: _Network, training: bool) -> GraphBuilder:
    """A backward op takes about twice its forward op's time, and reads that op's inputs and output.

    In half of the graphs a weight's gradient is an op of its own, as in a traced model.
    """
    builder, readers = GraphBuilder(), list[list[int]]([[] for _ in network.inputs])
    is_split = network.rng.random() < 0.5
    backward = [
        [f"b{layer}", f"w{layer}"][: 1 + bool(is_split and w)] for layer, w in enumerate(network.weights)
    ]
    backward = [names * (training and layer > 0) for layer, names in enumerate(backward)]
    for layer, inputs in enumerate(network.inputs):
        for source in inputs:
            readers[source].append(layer)
    for layer, weights in enumerate(network.weights):
        state = weights * (_ADAM_COPIES if training else 1)
        builder.add_op(f"f{layer}", seconds=network.seconds[layer], state_bytes=state, weight_bytes=weights)
        saved_for = [name for reader in readers[layer] for name in backward[reader]] + backward[layer][:1]
        builder.add_tensor(f"f{layer}", network.sizes[layer], [f"f{r}" for r in readers[layer]] + saved_for)
    for layer, names in reversed(list(enumerate(backward))):
        for name in names:
            seconds = network.seconds[layer] * network.rng.uniform(1.5, 2.5) / len(names)
            gradients = network.weights[layer] * (name == names[-1])
            builder.add_op(name, seconds=seconds, group=f"f{layer}", backward=True, gradient_bytes=gradients)
        for source in network.inputs[layer]:
            if backward[source]:
                builder.add_tensor(names[0], network.sizes[source], backward[source])
    return builder
