"""Finding which dimension of a call's inputs is the batch, and judging a split along it."""

from collections.abc import Iterator
from dataclasses import dataclass

from laplacer.problem.batch_facts import BatchFacts, Split
from laplacer.sources.tracing.batching.analysis import MEANINGLESS, Analysis, Kind, Obstacle, known_beforehand
from laplacer.sources.tracing.batching.samples import Axis, Samples, Wiring
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Program, Ref, Value

Seed = tuple[str, int]  # an input, and one of its dimensions

_SEQUENCE_OPS = ("attention", "bmm", "baddbmm")
_CERTAIN = (Kind.MIXES, Kind.NEEDS_TOTAL)


@dataclass
class Batch:
    seed: Seed
    analysis: Analysis
    obstacles: list[Obstacle]

    @property
    def size(self) -> int:
        return self.analysis.samples.size

    @property
    def axes(self) -> dict[str, Axis]:
        """For each input that holds the batch."""
        samples, inputs = self.analysis.samples, _inputs(self.analysis.program)
        found = {name: samples.axis(Ref(value, value.layout)) for name, value in inputs.items()}
        return {name: axis for name, axis in found.items() if axis}

    def facts(self, training: bool) -> BatchFacts:
        """Without gradients to accumulate, a split that is certain to change the outputs has no use."""
        meaningless = [obstacle for obstacle in self.obstacles if obstacle.kind in MEANINGLESS]
        is_certain = all(obstacle.kind in _CERTAIN for obstacle in self.obstacles)
        split = Split.EXACT if not self.obstacles else Split.ACCUMULATES
        if meaningless or (self.obstacles and is_certain and not training):
            split = Split.REFUSED
        norms = self.analysis.batch_norms
        # Batch norm needs two values in each channel.
        needs_two = any(op.args[0].layout.numel == self.size * op.args[0].layout.shape[1] for op in norms)
        reason = str(next(iter(meaningless or self.obstacles), ""))
        return BatchFacts(*self.seed, split, reason, bool(norms), 2 if needs_two else 1)


def find_batch(program: Program, call: Call, planned: Seed | None = None) -> Batch | None:
    """The first dimension along which a split is exact and divides most of the work, else the most usual one.

    `None` if no input has a dimension, or if the program's sizes depend on its data.
    """
    inputs = _inputs(program)
    seeds = [
        (name, dim) for name, value in inputs.items() for dim, size in enumerate(value.layout.shape) if size
    ]
    if not seeds or program.assumptions():
        return None
    search = _Search(program, call)
    if planned in seeds:
        return search.completed(search.along(planned))
    usual = search.along(seeds[0])
    if not usual.obstacles and (usual.size == 1 or _divides_the_work(usual)):
        return usual
    for other in search.others(usual, seeds):
        if other.size > 1 and not other.obstacles and _divides_the_work(other):
            return other
    second = seeds[0][0], 1
    if second in seeds and _is_sequence(usual):  # PyTorch's own layout: length, batch, width
        other = search.along(second)
        if other.size == 1 or (_divides_the_work(other) and not _is_sequence(other)):
            return search.completed(other)
    return search.completed(usual)


class _Search:
    def __init__(self, program: Program, call: Call) -> None:
        self._wiring, self._known = Wiring(program), known_beforehand(program)
        self._inputs, self._call = _inputs(program), call

    def along(self, seed: Seed, *more: Seed) -> Batch:
        size = self._inputs[seed[0]].layout.shape[seed[1]]
        seeds = [(self._inputs[name], dim) for name, dim in (seed, *more) if size > 1]
        analysis = Analysis(Samples(self._wiring, size, seeds), self._known)
        return Batch(seed, analysis, analysis.obstacles if size > 1 else [])

    def others(self, first: Batch, seeds: list[Seed]) -> Iterator[Batch]:
        """Dimensions that run together with one that was tried are not tried again."""
        tried, batch = {first.seed}, first
        for seed in seeds:
            tried |= {
                (name, axis.dim) for name, axis in batch.axes.items() if self._is_all(name, axis, batch)
            }
            if seed not in tried:
                yield (batch := self.along(seed))

    def _is_all(self, name: str, axis: Axis, batch: Batch) -> bool:
        return self._inputs[name].layout.shape[axis.dim] == batch.size

    def completed(self, batch: Batch) -> Batch:
        """Where samples are mixed, the trace need not tie all their inputs together: think of two towers.

        So an input that is as long as the batch is cut too, unless that dimension runs with a weight's.
        """
        if not batch.obstacles:
            return batch
        more, pointers, dim = [], [], batch.seed[1]
        for name, value in self._inputs.items():
            if name in batch.axes or not value.layout.shape:
                continue
            other = self.along((name, dim if value.layout.shape[dim : dim + 1] == (batch.size,) else 0))
            kinds = {obstacle.kind: obstacle for obstacle in other.obstacles}
            if Kind.PER_SAMPLE in kinds:
                continue
            if other.size == batch.size:
                more.append(other.seed)
            elif Kind.POINTS_INTO in kinds:  # the batch's rows belong to its samples, as nodes do to graphs
                pointers.append(kinds[Kind.POINTS_INTO])
        batch = self.along(batch.seed, *more) if more else batch
        batch.obstacles += pointers
        if any(obstacle.kind is Kind.BY_POSITION for obstacle in batch.obstacles):
            batch.obstacles += [
                Obstacle(Kind.PER_SAMPLE, f"the list {n!r}") for n in self._call.lists(batch.size)
            ]
        return batch


def _inputs(program: Program) -> dict[str, Value]:
    """Those that the model reads."""
    return {name: value for name, op in program.inputs.items() for value in op.outputs()}


def _divides_the_work(batch: Batch) -> bool:
    """Whether half of all that is computed from the inputs, by size, holds the batch."""
    program, strides = batch.analysis.program, batch.analysis.samples.strides
    derived = set(_inputs(program).values())
    for op in program.ops:
        if not op.backward and not derived.isdisjoint(op.reads()):
            derived.update(op.outputs())
    return sum(value.layout.numel * (1 if value in strides else -1) for value in derived) >= 0


def _is_sequence(batch: Batch) -> bool:
    """Whether the dimension is first attended over, or stepped through."""
    first = next(
        (obstacle.op for obstacle in batch.obstacles if obstacle.kind is not Kind.CHANGES_STATE), None
    )
    if first is None:
        return False
    is_stepped = (
        first in batch.analysis.samples.by_position and len(batch.analysis.samples.by_position) >= batch.size
    )
    return first.kind in _SEQUENCE_OPS or is_stepped
