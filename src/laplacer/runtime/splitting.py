"""Cutting a call's batch into parts, for micro-batches and replicas, and joining their outputs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.batch_facts import BatchFacts, batch_facts
from laplacer.runtime.accumulation import Reduction, part_weights, reduction_of
from laplacer.runtime.invoke import Tensors
from laplacer.runtime.portable_ops import with_wide_statistics
from laplacer.runtime.totals import Fetch, Totals
from laplacer.sources.tracing.batching.analysis import known_beforehand
from laplacer.sources.tracing.batching.batch import Batch, find_batch
from laplacer.sources.tracing.batching.parts import part_of
from laplacer.sources.tracing.batching.samples import Axis
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import Program, Ref, Value


class Feed(NamedTuple):
    """What one call's parts are given, and how much each counts."""

    tensors: Tensors  # by the values of the whole program: its inputs and its totals
    gradient_weights: list[float]  # by part
    output_weights: dict[int, list[float]]  # for each output that holds no samples, by part


def split_batch(
    model: torch.nn.Module, call: Call, whole: Program, training: bool, plan: Plan, replicas: int
) -> "WholeBatch":
    """Refuses a split that makes no sense."""
    if replicas * plan.microbatches == 1:
        return WholeBatch(whole, replicas)
    planned = batch_facts(plan.graph_info)
    batch = find_batch(whole, call, (planned.input, planned.dim) if planned else None)
    if batch is None:
        return WholeBatch(whole, replicas)
    facts = batch.facts(plan.graph_info["training"])
    rows = _share_out(batch.size, replicas, plan.microbatches, facts.fewest_samples)
    if sum(map(len, rows)) == 1:
        return WholeBatch(whole, replicas)
    if not batch.obstacles:
        return _ExactSplit(batch, rows)
    facts.refuse_if_meaningless(type(model).__name__)
    split = _Accumulation(batch, rows, model, call, training)
    split.facts = facts
    return split


def _share_out(size: int, replicas: int, microbatches: int, fewest: int) -> list[list[range]]:
    """By replica, then by micro-batch, as evenly as can be. A short batch leaves the last ones out."""

    def cut(rows: range, count: int) -> list[range]:
        count = max(min(count, len(rows) // fewest), 1)
        sizes = [len(rows) // count + (part < len(rows) % count) for part in range(count)]
        return [rows[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    shares = [cut(share, microbatches) for share in cut(range(size), replicas)]
    return shares + [[]] * (replicas - len(shares))


class WholeBatch:
    """A batch in one part. The splits build on it. Parts are numbered through all the replicas."""

    facts: BatchFacts | None = None  # of a split that is not exact

    def __init__(self, whole: Program, replicas: int) -> None:
        self.whole = whole
        self.programs = [whole]  # by part
        self.sizes = [1]  # in samples
        self.parts_of = [range(1), *[range(0)] * (replicas - 1)]  # by replica
        self.output_axes: dict[int, Axis] = {}

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        outputs = {index: [1.0] for index, leaf in enumerate(self.whole.outputs) if isinstance(leaf, Ref)}
        return Feed(_by_value(self.whole, call.tensors), [1.0], outputs)

    def inputs(self, feed: Feed, part: int) -> Tensors:
        return feed.tensors

    def is_even(self) -> bool:
        """Whether all replicas run the same programs."""
        return len({tuple(self.sizes[part] for part in parts) for parts in self.parts_of}) == 1

    def shape(self, output: int, samples: int) -> tuple[int, ...]:
        """Of an output, over that many of the samples."""
        shape = list(self.whole.outputs[output].layout.shape)
        if axis := self.output_axes.get(output):
            shape[axis.dim] = shape[axis.dim] // sum(self.sizes) * samples
        return tuple(shape)

    def join(self, output: int, pieces: Sequence[torch.Tensor], sizes: Sequence[int]) -> torch.Tensor:
        """Rows go back in their order. Other pieces, which are already weighted, are added."""
        # A model that is traced on one sample may squeeze its dimension away.
        pieces = [piece.reshape(self.shape(output, size)) for piece, size in zip(pieces, sizes, strict=True)]
        if len(pieces) == 1:
            return pieces[0]
        if (axis := self.output_axes.get(output)) is None:
            return torch.stack(pieces).sum(0, dtype=pieces[0].dtype)
        opened = [_by_sample(piece, axis, size) for piece, size in zip(pieces, sizes, strict=True)]
        return torch.cat(opened, axis.dim + 1).flatten(axis.dim, axis.dim + 2)


class _Split(WholeBatch):
    def __init__(self, batch: Batch, rows: list[list[range]]) -> None:
        self.whole, self._size, self._axes = batch.analysis.program, batch.size, batch.axes
        self._rows = [part for share in rows for part in share]
        self.sizes = list(map(len, self._rows))
        self.parts_of = [range(*ends) for ends in pairwise(accumulate(map(len, rows), initial=0))]
        refs = {index: leaf for index, leaf in enumerate(self.whole.outputs) if isinstance(leaf, Ref)}
        axes = {index: batch.analysis.samples.axis(ref) for index, ref in refs.items()}
        self.output_axes = {index: axis for index, axis in axes.items() if axis}
        self._others = {index: ref for index, ref in refs.items() if index not in self.output_axes}

    def _cut(self, tensors: Mapping[str, torch.Tensor], rows: range) -> dict[str, torch.Tensor]:
        cut = dict(tensors)
        for name, axis in self._axes.items():
            own = _by_sample(tensors[name], axis, self._size).narrow(axis.dim + 1, rows.start, len(rows))
            cut[name] = own.flatten(axis.dim, axis.dim + 2)
        return cut

    def inputs(self, feed: Feed, part: int) -> Tensors:
        named = {
            name: feed.tensors[value] for name, op in self.whole.inputs.items() for value in op.outputs()
        }
        return _by_value(self.programs[part], self._cut(named, self._rows[part]))


class _ExactSplit(_Split):
    """Each part runs the whole batch's own ops on its rows, and the parts' sums are added."""

    def __init__(self, batch: Batch, rows: list[list[range]]) -> None:
        super().__init__(batch, rows)
        by_size = {size: part_of(batch.analysis, size) for size in dict.fromkeys(self.sizes)}
        self.programs = [by_size[size][0] for size in self.sizes]
        self._given = [by_size[size][1] for size in self.sizes]
        self._totals = Totals(
            self.whole, [total for _, given in by_size.values() for total in given.values()]
        )
        count = len(self.sizes)
        self._output_weights = {
            index: [1.0] * count if ref.value in batch.analysis.sums else _first_alone(count)
            for index, ref in self._others.items()
        }

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        tensors = _by_value(self.whole, call.tensors) | self._totals(call.tensors, fetch, device)
        return Feed(tensors, [1.0] * len(self.sizes), self._output_weights)

    def inputs(self, feed: Feed, part: int) -> Tensors:
        totals = {value: feed.tensors[total] for value, total in self._given[part].items()}
        return super().inputs(feed, part) | totals


class _Accumulation(_Split):
    """Each part is traced and run as a batch of its own, and the parts' results are averaged."""

    def __init__(
        self, batch: Batch, rows: list[list[range]], model: torch.nn.Module, call: Call, training: bool
    ) -> None:
        super().__init__(batch, rows)
        by_size = {size: self._trace(model, call, training, size) for size in dict.fromkeys(self.sizes)}
        self.programs = [by_size[size] for size in self.sizes]
        for size, program in by_size.items():
            self._match_outputs(program, size)
        self._reductions: dict[int, tuple[dict[int, Reduction], Totals]] = {}  # by size
        for size, program in (by_size | {self._size: self.whole}).items():
            known = known_beforehand(program)
            found = {index: reduction_of(program.outputs[index], known) for index in self._others}
            divisors = [ref.value for reduction in found.values() for ref in reduction.divisors]
            self._reductions[size] = found, Totals(program, divisors)
        self._sums = batch.analysis.sums

    def _trace(self, model: torch.nn.Module, call: Call, training: bool, size: int) -> Program:
        part = call.with_tensors(self._cut(call.tensors, range(size)))
        try:
            return with_wide_statistics(capture(model, part, training, self.whole.loss_index))
        except LaplacerError as error:
            raise LaplacerError(
                f"the model takes the whole batch, but not a part of it, with {', '.join(self._axes)} cut "
                f"to {size} of {self._size} samples. Place it with microbatches=1 and replicas=1.\n{error}"
            ) from error

    def _match_outputs(self, part: Program, size: int) -> None:
        """Where the trace lost sight of the samples, a dimension that has shrunk with them shows them."""
        if part.output_structure != self.whole.output_structure:
            raise _cannot_join("the model's outputs")
        for index, ref in list(self._others.items()):
            shapes = zip(ref.layout.shape, part.outputs[index].layout.shape, strict=False)
            if dims := [dim for dim, lengths in enumerate(shapes) if lengths == (self._size, size)]:
                self.output_axes[index] = Axis(dims[0])
                del self._others[index]
        for index in (*self._others, *self.output_axes):
            if part.outputs[index].layout.numel != torch.Size(self.shape(index, size)).numel():
                raise _cannot_join(f"an output of shape {self.whole.outputs[index].layout.shape}")

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        def reduced(rows: range) -> dict[int, tuple[Reduction, float]]:
            reductions, totals = self._reductions[len(rows)]
            known = totals(self._cut(call.tensors, rows), fetch, device)
            return {index: (each, each.denominator(known)) for index, each in reductions.items()}

        whole, parts, weights = reduced(range(self._size)), list(map(reduced, self._rows)), {}
        for index, ref in self._others.items():
            weights[index] = part_weights(whole[index], [part[index] for part in parts], self.sizes)
            if not ref.layout.dtype.is_floating_point and set(weights[index]) != {1.0}:
                if ref.value in self._sums:
                    raise _cannot_join(f"an output of {ref.layout.dtype} that is no sum")
                weights[index] = _first_alone(len(parts))
        return Feed(_by_value(self.whole, call.tensors), weights.get(0, [1.0] * len(parts)), weights)


def _by_value(program: Program, tensors: Mapping[str, torch.Tensor]) -> dict[Value, torch.Tensor]:
    return {value: tensors[name] for name, op in program.inputs.items() for value in op.outputs()}


def _by_sample(tensor: torch.Tensor, axis: Axis, samples: int) -> torch.Tensor:
    """With the axis opened into three dimensions, of which the middle one counts the samples."""
    return tensor.unflatten(axis.dim, (tensor.shape[axis.dim] // (samples * axis.run), samples, axis.run))


def _first_alone(count: int) -> list[float]:
    return [1.0] + [0.0] * (count - 1)


def _cannot_join(what: str) -> LaplacerError:
    return LaplacerError(
        f"{what} cannot be put together from the parts of a batch. Return values for each sample, "
        "or place with microbatches=1 and replicas=1."
    )
