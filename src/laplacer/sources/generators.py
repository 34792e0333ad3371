"""Seeded synthetic networks, in several families, for training policies and for scaling studies."""

from collections.abc import Callable

import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph, GraphBuilder

_ADAM_COPIES = 4


class _Sketch:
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


def _branches(sketch: _Sketch, source: int) -> int:
    count = sketch.between(2, 7)
    return sketch.join([sketch.branch(source, sketch.between(1, 5), 1.5 / count) for _ in range(count)])


def _residual(sketch: _Sketch, source: int) -> int:
    return sketch.join(
        [sketch.branch(source, sketch.between(2, 3)), sketch.branch(source, sketch.between(0, 1))]
    )


def _towers(sketch: _Sketch, source: int) -> int:
    depth = sketch.between(3, 12)
    return sketch.join(
        [sketch.branch(source, depth + sketch.between(0, 3)) for _ in range(sketch.between(2, 6))]
    )


def _nested(sketch: _Sketch, source: int, depth: int = 3) -> int:
    if not depth or sketch.rng.random() < 0.15:
        return sketch.branch(source, sketch.between(1, 3))
    if sketch.rng.random() < 0.35:
        return _nested(sketch, _nested(sketch, source, depth - 1), depth - 1)
    return sketch.join([_nested(sketch, source, depth - 1) for _ in range(sketch.between(2, 3))])


def _random_wiring(sketch: _Sketch, source: int) -> int:
    nodes, unread, reach = [source], set[int](), sketch.between(3, 16)
    for _ in range(sketch.between(8, 32)):
        inputs = sketch.rng.choice(nodes[-reach:], sketch.between(1, 2)).tolist()
        merged = sketch.join(inputs) if len(set(inputs)) > 1 else inputs[0]
        nodes.append(sketch.branch(merged, sketch.between(1, 3)))
        unread = unread - set(inputs) | {nodes[-1]}
    return sketch.join(sorted(unread))


def _layered(sketch: _Sketch, source: int) -> int:
    row, width = [source], sketch.between(2, 12)
    for _ in range(sketch.between(3, 8)):
        picks = [
            [row[slot % len(row)], *sketch.rng.choice(row, sketch.between(0, 2))] for slot in range(width)
        ]
        row = [sketch.layer([int(pick) for pick in inputs], True, sketch.size) for inputs in picks]
    return sketch.join(row)


def _long_skips(sketch: _Sketch, source: int) -> int:
    skips = []
    for _ in range(sketch.between(2, 5)):
        source = sketch.branch(source, 2)
        skips.append(sketch.branch(source, sketch.between(0, 2)))
    for skip in reversed(skips):
        source = sketch.branch(sketch.join([source, skip]), 2)
    return source


FAMILIES: dict[str, Callable[[_Sketch, int], int]] = {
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
    sketch, last = _Sketch(np.random.default_rng(seed)), 0
    shrinkage = sketch.rng.uniform(0, 2)
    while len(sketch.inputs) < layers:
        sketch.size = 1e7 * np.exp(shrinkage * (0.5 - len(sketch.inputs) / layers))
        last = FAMILIES[family](sketch, last)
    return _build(sketch, training).build(name=f"{family}-{layers}-{seed}")


def _build(sketch: _Sketch, training: bool) -> GraphBuilder:
    """A backward op takes about twice its forward op's time, and reads that op's inputs and output.

    In half of the graphs a weight's gradient is an op of its own, as in a traced model.
    """
    builder, readers = GraphBuilder(), list[list[int]]([[] for _ in sketch.inputs])
    is_split = sketch.rng.random() < 0.5
    backward = [
        [f"b{layer}", f"w{layer}"][: 1 + bool(is_split and w)] for layer, w in enumerate(sketch.weights)
    ]
    backward = [names * (training and layer > 0) for layer, names in enumerate(backward)]
    for layer, inputs in enumerate(sketch.inputs):
        for source in inputs:
            readers[source].append(layer)
    for layer, weights in enumerate(sketch.weights):
        state = weights * (_ADAM_COPIES if training else 1)
        builder.add_op(f"f{layer}", seconds=sketch.seconds[layer], state_bytes=state, weight_bytes=weights)
        saved_for = [name for reader in readers[layer] for name in backward[reader]] + backward[layer][:1]
        builder.add_tensor(f"f{layer}", sketch.sizes[layer], [f"f{r}" for r in readers[layer]] + saved_for)
    for layer, names in reversed(list(enumerate(backward))):
        for name in names:
            seconds = sketch.seconds[layer] * sketch.rng.uniform(1.5, 2.5) / len(names)
            gradients = sketch.weights[layer] * (name == names[-1])
            builder.add_op(name, seconds=seconds, group=f"f{layer}", backward=True, gradient_bytes=gradients)
        for source in sketch.inputs[layer]:
            if backward[source]:
                builder.add_tensor(names[0], sketch.sizes[source], backward[source])
    return builder
