"""The programs for the parts of a batch, and each part's weight: exact, or as in gradient accumulation."""

from dataclasses import replace
from functools import partial

import torch

from laplacer.errors import LaplacerError
from laplacer.lowering.batch import Rows, share_out
from laplacer.problem import Plan
from laplacer.problem.batch_facts import BatchFacts, batch_facts
from laplacer.runtime.batch_parts import BatchParts, Feed
from laplacer.runtime.loss_terms import Evaluated, Term, Terms, part_weights
from laplacer.runtime.totals import Fetch, Totals
from laplacer.sources.tracing.batching.batch import Batch, Seed, find_batch
from laplacer.sources.tracing.batching.labels import counts_labels, zero_without_labels
from laplacer.sources.tracing.batching.parts import part_of
from laplacer.sources.tracing.batching.samples import Axis
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import Program
from laplacer.sources.tracing.replay import Tensors


def split_batch(
    model: torch.nn.Module, call: Call, whole: Program, training: bool, plan: Plan, replicas: int
) -> BatchParts:
    """Divide the call among the replicas and micro-batches. Refuses a split that makes no sense."""
    unsplit, planned = BatchParts(whole, share_out(1, replicas, 1)), batch_facts(plan.graph_info)
    seed = Seed(planned.input, planned.dim, planned.copies, planned.run) if planned else None
    if replicas * plan.microbatches == 1 or (batch := find_batch(whole, call, seed)) is None:
        return unsplit
    facts = batch.facts(plan.graph_info["training"])
    rows = share_out(batch.size, replicas, plan.microbatches, facts.fewest_samples)
    if sum(map(len, rows)) == 1:
        return unsplit
    if not batch.obstacles:
        return _ExactSplit(batch, rows)
    facts.refuse_if_meaningless(type(model).__name__)
    return _Accumulation(batch, rows, facts, model, call, training)


class _ExactSplit(BatchParts):
    """Each part runs the whole batch's own ops on its rows, and the parts' sums are added."""

    def __init__(self, batch: Batch, rows: Rows) -> None:
        super().__init__(batch.analysis.program, rows, batch)
        by_size = {size: part_of(batch.analysis, size) for size in dict.fromkeys(self.sizes)}
        self.programs = [by_size[size][0] for size in self.sizes]
        self._given = [by_size[size][1] for size in self.sizes]
        self._totals = Totals(self.whole, [each for _, given in by_size.values() for each in given.values()])
        same = [index for index, ref in self.other_outputs.items() if ref.value not in batch.analysis.sums]
        self._output_weights = dict.fromkeys(same, _first_alone(len(self.sizes)))

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        totals = self._totals(call.tensors, fetch, device)
        return Feed(call.tensors, totals, [1.0] * len(self.sizes), self._output_weights)

    def inputs(self, feed: Feed, part: int) -> Tensors:
        totals = {value: feed.totals[total] for value, total in self._given[part].items()}
        return super().inputs(feed, part) | totals


class _Accumulation(BatchParts):
    """Each part is traced and run as a batch of its own, and the parts' results are averaged."""

    def __init__(
        self, batch: Batch, rows: Rows, facts: BatchFacts, model: torch.nn.Module, call: Call, training: bool
    ) -> None:
        super().__init__(batch.analysis.program, rows, batch)
        self.facts, self._sums = facts, batch.analysis.sums
        by_size = {size: self._trace(model, call, training, size) for size in dict.fromkeys(self.sizes)}
        self.programs = [by_size[size] for size in self.sizes]
        for size, program in by_size.items():
            self._match_outputs(program, size)
        self._terms: dict[int, tuple[dict[int, list[Term]], Totals]] = {}  # by size, then by output
        for size, program in (by_size | {batch.size: self.whole}).items():
            finder = Terms(program)
            found = {index: finder.of(program.outputs[index]) for index in self.other_outputs}
            divisors = [ref.value for terms in found.values() for term in terms for ref, _ in term.divisors]
            self._terms[size] = found, Totals(program, divisors)
        for loss in [op for program in by_size.values() for op in program.ops if counts_labels(op)]:
            loss.function = partial(zero_without_labels, loss.function)

    def _trace(self, model: torch.nn.Module, call: Call, training: bool, size: int) -> Program:
        # One program serves all parts of a size, so it takes the whole batch's path through mask checks.
        checked = {name for check in self.whole.mask_checks for name in check.inputs} - self.input_axes.keys()
        masks = {
            n: t[:size] for n, t in call.tensors.items() if n in checked and t.shape[:1] == (sum(self.sizes),)
        }
        part = call.with_tensors({**self.cut(call.tensors, range(size)), **masks})
        part = replace(part, mask_answers=self.whole.mask_answers())
        try:
            return capture(model, part, training, self.whole.loss_index)
        except LaplacerError as error:
            raise LaplacerError(
                f"the model takes the whole batch, but not a part of it, with {', '.join(self.input_axes)} "
                f"cut to {size} samples. Place it with microbatches=1 and replicas=1.\n{error}"
            ) from error

    def _match_outputs(self, part: Program, size: int) -> None:
        """Where the trace lost sight of the samples, a dimension that has shrunk with them shows them."""
        if part.output_structure != self.whole.output_structure:
            raise _cannot_join("the model's outputs")
        for index, ref in list(self.other_outputs.items()):
            shapes = zip(ref.layout.shape, part.outputs[index].layout.shape, strict=False)
            if dims := [dim for dim, lengths in enumerate(shapes) if lengths == (sum(self.sizes), size)]:
                self.output_axes[index] = Axis(dims[0])
                del self.other_outputs[index]
        for index in (*self.other_outputs, *self.output_axes):
            if part.outputs[index].layout.numel != torch.Size(self.shape(index, size)).numel():
                raise _cannot_join(f"an output of shape {self.whole.outputs[index].layout.shape}")

    def feed(self, call: Call, fetch: Fetch, device: torch.device) -> Feed:
        def evaluated(rows: range) -> dict[int, Evaluated]:
            found, totals = self._terms[len(rows)]
            known = totals(self.cut(call.tensors, rows), fetch, device)
            return {i: [(term, term.denominator(known)) for term in terms] for i, terms in found.items()}

        whole, parts, weights = evaluated(range(sum(self.sizes))), list(map(evaluated, self.rows)), {}
        for index, ref in self.other_outputs.items():
            weights[index] = part_weights(whole[index], [part[index] for part in parts], self.sizes)
            if not ref.layout.dtype.is_floating_point and set(weights[index]) != {1.0}:
                if ref.value in self._sums:
                    raise _cannot_join(f"an output of {ref.layout.dtype} that is no sum")
                weights[index] = _first_alone(len(parts))
        return Feed(call.tensors, {}, weights.get(0, [1.0] * len(parts)), weights)


def _first_alone(count: int) -> list[float]:
    return [1.0] + [0.0] * (count - 1)


def _cannot_join(what: str) -> LaplacerError:
    return LaplacerError(
        f"{what} cannot be put together from the parts of a batch. Return values for each sample, "
        "or place with microbatches=1 and replicas=1."
    )
