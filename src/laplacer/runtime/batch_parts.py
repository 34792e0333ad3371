"""Cutting a call's inputs into the parts of a batch, and joining the parts' outputs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from laplacer.lowering.batch import Rows
from laplacer.problem.batch_facts import BatchFacts
from laplacer.runtime.totals import Fetch
from laplacer.sources.tracing.batching.batch import Batch
from laplacer.sources.tracing.batching.samples import Axis
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Program, Ref
from laplacer.sources.tracing.replay import Tensors


class Feed(NamedTuple):
    """The inputs of one call, and how much each part's gradients and outputs count."""

    inputs: Mapping[str, torch.Tensor]  # of the whole batch
    totals: Tensors
    gradient_weights: list[float]  # by part
    output_weights: dict[int, list[float]]  # for each output that holds no samples, by part


class BatchParts:
    """The parts of a batch, numbered through all the replicas, and the program that each one runs.

    This base class serves a batch that is not split. `splitting.py` has the subclasses that split one.
    """

    facts: BatchFacts | None = None  # set only if the split is not exact

    def __init__(self, whole: Program, rows: Rows, batch: Batch | None = None) -> None:
        self.whole, self.rows = whole, [part for share in rows for part in share]
        self.programs, self.sizes = [whole] * len(self.rows), list(map(len, self.rows))
        self.parts_of = [range(*ends) for ends in pairwise(accumulate(map(len, rows), initial=0))]
        refs = {index: leaf for index, leaf in enumerate(whole.outputs) if isinstance(leaf, Ref)}
        axes = {index: batch.analysis.samples.axis(ref) for index, ref in refs.items()} if batch else {}
        self.input_axes = batch.axes if batch else {}
        self.output_axes = {index: axis for index, axis in axes.items() if axis}
        self.other_outputs = {index: ref for index, ref in refs.items() if index not in self.output_axes}

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        return Feed(call.tensors, {}, [1.0], {})

    def inputs(self, feed: Feed, part: int) -> Tensors:
        tensors = self.cut(feed.inputs, self.rows[part]) if self.input_axes else feed.inputs
        ops = self.programs[part].inputs
        return {value: tensors[name] for name, op in ops.items() for value in op.results if value}

    def cut(self, tensors: Mapping[str, torch.Tensor], rows: range) -> dict[str, torch.Tensor]:
        cut = dict(tensors)
        for name, axis in self.input_axes.items():
            own = _by_sample(tensors[name], axis, sum(self.sizes)).narrow(axis.dim + 1, rows.start, len(rows))
            cut[name] = own.flatten(axis.dim, axis.dim + 2)
        return cut

    def is_even(self) -> bool:
        """Whether all replicas run the same programs."""
        return len({tuple(self.sizes[part] for part in parts) for parts in self.parts_of}) == 1

    def shape(self, output: int, samples: int) -> tuple[int, ...]:
        """The shape of an output for that many samples."""
        shape = list(self.whole.outputs[output].layout.shape)
        if axis := self.output_axes.get(output):
            shape[axis.dim] = shape[axis.dim] // sum(self.sizes) * samples
        return tuple(shape)

    def join(self, output: int, pieces: Sequence[torch.Tensor], sizes: Sequence[int]) -> torch.Tensor:
        """Put an output together from the parts' pieces.

        Pieces that hold samples are concatenated in order. Other pieces are already weighted, and are added.
        """
        # A model that is traced on one sample may squeeze its dimension away.
        shapes = zip(pieces, [self.shape(output, size) for size in sizes], strict=True)
        pieces = [piece if piece.shape == shape else piece.reshape(shape) for piece, shape in shapes]
        if len(pieces) == 1:
            return pieces[0]
        if (axis := self.output_axes.get(output)) is None:
            return torch.stack(pieces).sum(0, dtype=pieces[0].dtype)
        opened = [_by_sample(piece, axis, size) for piece, size in zip(pieces, sizes, strict=True)]
        return torch.cat(opened, axis.dim + 1).flatten(axis.dim, axis.dim + 2)


def _by_sample(tensor: torch.Tensor, axis: Axis, samples: int) -> torch.Tensor:
    """Unflatten the axis into three dimensions, of which the middle one counts the samples."""
    return tensor.unflatten(axis.dim, (tensor.shape[axis.dim] // (samples * axis.run), samples, axis.run))
