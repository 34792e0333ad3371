"""Finding which dimension of a call's inputs is the batch, and judging a split along it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from laplacer.problem.batch_facts import BatchFacts, Split
from laplacer.problem.earlier_plans import RECURRENT
from laplacer.sources.tracing.batching.analysis import MEANINGLESS, Analysis, Kind, Obstacle, known_beforehand
from laplacer.sources.tracing.batching.positions import given_groups
from laplacer.sources.tracing.batching.samples import Axis, Samples, Wiring
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Op, Program, Ref, Value

_ATTENDS = ("attention", "bmm", "baddbmm")
_SLIDES = ("convolution", "pool")
_CERTAIN = (Kind.MIXES, Kind.NEEDS_TOTAL)


class Seed(NamedTuple):
    """A dimension of an input. A sample may have several rows there, as a pair of answers does."""

    input: str
    dim: int
    copies: int = 1  # all first rows, then all second ones
    run: int = 1  # each sample's rows side by side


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
        """The batch's axis in each input that holds it."""
        samples, inputs = self.analysis.samples, _inputs(self.analysis.program)
        found = {name: samples.axis(Ref(value, value.layout)) for name, value in inputs.items()}
        return {name: axis for name, axis in found.items() if axis}

    @property
    def slicers(self) -> list[Op]:
        """The forward ops that take only some of the rows, as `x[0]` and `x.chunk(2)` do."""
        ops = (obstacle.op for obstacle in self.obstacles if obstacle.op and not obstacle.op.backward)
        return [op for op in dict.fromkeys(ops) if op in self.analysis.samples.by_position]

    def facts(self, training: bool) -> BatchFacts:
        """What a graph records of the batch.

        In inference, a split that is certain to change the outputs is refused: no gradients can accumulate.
        """
        meaningless = [obstacle for obstacle in self.obstacles if obstacle.kind in MEANINGLESS]
        is_certain = all(obstacle.kind in _CERTAIN for obstacle in self.obstacles)
        split = Split.ACCUMULATES if self.obstacles else Split.EXACT
        if meaningless or (self.obstacles and is_certain and not training):
            split = Split.REFUSED
        norms = self.analysis.batch_norms
        # Batch norm needs two values in each channel.
        needs_two = any(op.args[0].layout.numel == self.size * op.args[0].layout.shape[1] for op in norms)
        return BatchFacts(
            **self.seed._asdict(),
            split=split,
            reason=str(next(iter(meaningless or self.obstacles), "")),
            batch_norm=bool(norms),
            fewest_samples=2 if needs_two else 1,
        )


def find_batch(program: Program, call: Call, planned: Seed | None = None) -> Batch | None:
    """The first dimension along which a split is exact and divides most of the work, else the most usual one.

    `None` if no input has a dimension, or if the program's sizes depend on its data.
    """
    shapes = {name: value.layout.shape for name, value in _inputs(program).items()}
    seeds = [Seed(name, dim) for name, shape in shapes.items() for dim, size in enumerate(shape) if size]
    if not seeds or program.assumptions():
        return None
    search = _Search(program, call)
    is_there = planned and Seed(planned.input, planned.dim) in seeds
    if planned and is_there and shapes[planned.input][planned.dim] % (planned.copies * planned.run) == 0:
        return search.completed(search.along(planned))
    usual = search.regrouped(search.along(seeds[0]))
    if not usual.obstacles and (usual.size == 1 or _divides_the_work(usual)):
        return usual
    loops_over_rows = len(usual.slicers) >= usual.size and not _is_recurrent(usual)
    for other in () if loops_over_rows else search.others(usual, seeds):
        if other.size > 1 and not other.obstacles and _divides_the_work(other):
            return other
    second = Seed(seeds[0].input, 1)
    if usual.obstacles and second in seeds and _has_length_first(usual, other := search.along(second)):
        return search.completed(other)
    return search.completed(usual)


class _Search:
    def __init__(self, program: Program, call: Call) -> None:
        self._wiring, self._known = Wiring(program), known_beforehand(program)
        self._inputs, self._call = _inputs(program), call

    def _length(self, name: str, dim: int) -> int:
        return self._inputs[name].layout.shape[dim]

    def along(self, seed: Seed, *more: Seed) -> Batch:
        size = self._length(seed.input, seed.dim) // (seed.copies * seed.run)
        starts = [(self._inputs[each.input], Axis(each.dim, each.run)) for each in (seed, *more) if size > 1]
        analysis = Analysis(Samples(self._wiring, size, starts), self._known)
        return Batch(seed, analysis, analysis.obstacles)

    def regrouped(self, batch: Batch) -> Batch:
        """The batch with the rows that the model pairs up kept together, if that is why it slices it."""
        slots = [slot for op in batch.slicers[:1] for slot in self._wiring.of_op[op]]
        refs = [slot.ref for slot in slots if slot.ref.value in batch.analysis.samples.strides]
        counts = {ref.value.layout.numel // max(ref.layout.numel, 1) for ref in refs}
        counts |= {size for ref in refs for size in ref.layout.shape}
        for count in sorted(count for count in counts if 1 < count < batch.size and batch.size % count == 0):
            for seed in (batch.seed._replace(copies=count), batch.seed._replace(run=count)):
                if not (other := self.along(seed)).slicers:
                    return other
        return batch

    def others(self, first: Batch, seeds: list[Seed]) -> Iterator[Batch]:
        """The batches along the other seeds, less those that run together with one that was tried."""
        tried, batch = {Seed(first.seed.input, first.seed.dim)}, first
        for seed in seeds:
            tied = {Seed(name, axis.dim) for name, axis in batch.axes.items()}
            tried |= {each for each in tied if self._length(each.input, each.dim) == batch.size}
            if seed not in tried:
                yield (batch := self.along(seed))

    def completed(self, batch: Batch) -> Batch:
        """The batch with the inputs that the trace did not tie to it, as in a model with two towers.

        An input that is as long as the batch is cut too, unless that dimension runs with another one.
        """
        if not batch.obstacles:
            return batch
        more, axes, dim = [], batch.axes, batch.seed.dim
        pointers, loose = list[Obstacle](), list[str]()
        for name, value in self._inputs.items():
            if name in axes or not value.layout.shape:
                continue
            other = self.along(Seed(name, dim if value.layout.shape[dim : dim + 1] == (batch.size,) else 0))
            kinds = {obstacle.kind: obstacle for obstacle in other.obstacles}
            if Kind.PER_SAMPLE in kinds or any(axes.get(n, axis) != axis for n, axis in other.axes.items()):
                continue
            if other.size == batch.size:
                more.append(other.seed)
            elif Kind.POINTS_INTO in kinds:  # the batch's rows belong to its samples, as nodes do to graphs
                pointers.append(kinds[Kind.POINTS_INTO])
            else:
                loose.append(f"input {name!r}")
        batch = self.along(batch.seed, *more) if more else batch
        pointers += [
            Obstacle(Kind.POINTS_INTO, v.name) for v in given_groups(batch.analysis.samples, self._known)
        ]
        # A model that goes row by row may find each row's share of these by the row's number.
        loose = [name for name in loose if batch.slicers]
        if any(obstacle.kind is Kind.BY_POSITION for obstacle in batch.obstacles):
            loose += [f"the list {name!r}" for name in self._call.lists(batch.size, batch.axes)]
        batch.obstacles += [*pointers, *(Obstacle(Kind.PER_SAMPLE, name) for name in loose)]
        return batch


def _inputs(program: Program) -> dict[str, Value]:
    """The inputs that the model reads."""
    return {name: value for name, op in program.inputs.items() for value in op.outputs()}


def _divides_the_work(batch: Batch) -> bool:
    """Whether half of all that the forward pass makes of the inputs, by size, holds the batch."""
    values, strides = batch.analysis.program.made_from_inputs(), batch.analysis.samples.strides
    return sum(value.layout.numel * (1 if value in strides else -1) for value in values) >= 0


def _has_length_first(first: Batch, second: Batch) -> bool:
    """Whether the inputs are laid out as length, batch, width, as PyTorch's own sequences are."""
    if second.size == 1:
        return _is_sequence(first)
    if not _divides_the_work(second) or _is_sequence(second):
        return False
    return _is_sequence(first) or (len(second.axes) > len(first.axes) and not first.slicers)


def _is_sequence(batch: Batch) -> bool:
    """Whether the first op that mixes this dimension attends over it, slides along it or steps through it."""
    ops = (obstacle.op for obstacle in batch.obstacles if obstacle.kind is not Kind.CHANGES_STATE)
    if (first := next(ops, None)) is None:
        return False
    is_sliding = any(part in first.kind for part in _SLIDES)
    is_stepping = first.kind in RECURRENT or (first in batch.slicers and _is_recurrent(batch))
    return first.kind in _ATTENDS or is_sliding or is_stepping


def _is_recurrent(batch: Batch) -> bool:
    """Whether two slices of a tensor are worked on together before its last is taken, and not just added."""
    slicers, strides = batch.slicers, batch.analysis.samples.strides
    sources = {op: ref for op in slicers for ref in op.refs() if ref.value in strides}
    own = {op: ref.offset for op, ref in sources.items() if ref.value is next(iter(sources.values())).value}
    seen: dict[Value, set[int]] = {}
    for op in batch.analysis.program.ops:
        offsets = set().union(*(seen.get(value, ()) for value in op.reads()))
        if op.kind not in ("add", "add_", "cat", "stack") and len(offsets) > 1:
            return bool(own)
        offsets |= {own.pop(op)} if op in own else set()
        seen |= dict.fromkeys(op.outputs(), offsets)
    return False
