"""A kind of call is all those that differ only in their tensors' sizes. They share an analysis."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.batch_facts import Split, batch_facts
from laplacer.runtime.engines.hidden_states import loss_in
from laplacer.runtime.engines.loss_weights import check_totals, deciding_terms
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.twin import BlockCall, Trace, Twin, meta_input
from laplacer.runtime.loss_terms import Term, Terms
from laplacer.runtime.totals import Totals
from laplacer.sources.tracing.batching.batch import Batch, Seed, find_batch
from laplacer.sources.tracing.batching.samples import Axis
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Program, Ref

_MOST_SIZES = 512  # whose traces are kept


class BatchAxis(NamedTuple):
    """The batch lies `copies` times along `dim`, as it does twice in `cat([chosen, rejected])`."""

    dim: int
    copies: int = 1

    def cut(self, tensor: torch.Tensor, samples: int, rows: range) -> torch.Tensor:
        own = self._by_sample(tensor, samples).narrow(self.dim + 1, rows.start, len(rows))
        return own.flatten(self.dim, self.dim + 2)

    def join(self, pieces: Sequence[torch.Tensor], sizes: Sequence[int]) -> torch.Tensor:
        opened = [self._by_sample(piece, size) for piece, size in zip(pieces, sizes, strict=True)]
        joined = torch.cat(opened, self.dim + 1) if opened[1:] else opened[0]
        return joined.flatten(self.dim, self.dim + 2)

    def resized(self, shape: Sequence[int], samples: int, wanted: int) -> list[int]:
        return [size // samples * wanted if dim == self.dim else size for dim, size in enumerate(shape)]

    def _by_sample(self, tensor: torch.Tensor, samples: int) -> torch.Tensor:
        return tensor.unflatten(
            self.dim, (self.copies, samples, tensor.shape[self.dim] // self.copies // samples)
        )


class Sized(NamedTuple):
    """The trace and the loss's terms for inputs of one size."""

    trace: Trace
    terms: dict[int, list[Term]]  # of each output that is weighed
    totals: Totals  # works out their divisors


class CallKind:
    """Where the batch lies in a kind of call's inputs and outputs, and a quick trace for each size."""

    def __init__(self, twin: Twin, settings: Settings, call: Call, training: bool) -> None:
        self._twin, self._settings, self.training = twin, settings, training
        info, self._sized = settings.plan.graph_info, OrderedDict[Hashable, Sized]()
        inputs = info["inputs"]
        shapes = {
            name: inputs[name]["shape"] if name in inputs else t.shape for name, t in call.tensors.items()
        }
        planned = call.with_tensors(
            {name: meta_input(shapes[name], t.dtype) for name, t in call.tensors.items()}
        )
        self.trace = twin.trace(planned)
        program = self.trace.program
        for name, op in program.inputs.items():
            if name not in inputs and op.outputs() and len(shapes[name]):
                raise LaplacerError(
                    f"the plan has no input {name!r}. {suggest(name, inputs)} Or trace with it."
                )
        self.is_random = any(op.is_random for op in program.ops)
        self.changed = {value.names[0] for op in program.ops for value in op.changes if value.names}
        self.outputs = (
            self._loss() if training else [i for i, x in enumerate(program.outputs) if isinstance(x, Ref)]
        )
        self.facts = batch_facts(info) if settings.data * settings.microbatches > 1 else None
        self.is_exact = bool(self.facts and self.facts.split is Split.EXACT)
        self.input_axes, self.output_axes = dict[str, BatchAxis](), dict[int, BatchAxis]()
        self.size, self._rows_per_sample = 1, ("", 1)
        batch = self._find_batch(planned) if settings.data * settings.microbatches > 1 else None
        self.weighed = [index for index in self.outputs if index not in self.output_axes] if batch else []
        whole = self._with_terms(self.trace)
        terms = [term for terms in whole.terms.values() for term in terms]
        # Whether the parts' denominators are known to add up, as a cross-entropy's count of labels does.
        self.adds_up = all(_only_counts_labels(term, program) for term in terms)
        if batch and self.is_exact:
            check_totals(batch.analysis, [program.outputs[index] for index in self.outputs], terms)
        self._skipped = self._blocks_to_skip(planned, whole)

    def _loss(self) -> list[int]:
        program, info = self.trace.program, self._settings.plan.graph_info
        numbered = program.output_structure.fill(
            i if x is not None else x for i, x in enumerate(program.outputs)
        )
        index = loss_in(numbered, info.get("loss_index", 0))
        loss = None if index is None else program.outputs[index]
        if not isinstance(loss, Ref) or loss.layout.numel != 1:
            raise LaplacerError(
                f"this call returns no scalar loss. The plan takes {sorted(info['inputs'])}. "
                "If the model has no loss, wrap it in a module that returns one, and trace that."
            )
        return [index]

    def _find_batch(self, planned: Call) -> Batch:
        facts, program, name = self.facts, self.trace.program, self._settings.plan.graph_name
        seed = Seed(facts.input, facts.dim, facts.copies, facts.run) if facts else None
        batch = find_batch(program, planned, seed)
        if batch is None or not batch.axes:
            raise LaplacerError(
                f"this call of {name} has no batch to split. Give it the inputs that were traced."
            )
        if facts:
            facts.refuse_if_meaningless(name)
        self.size, seed, tensors = batch.size, batch.seed, planned.tensors
        self._rows_per_sample = seed.input, seed.copies * seed.run

        def general(axis: Axis, shape: Sequence[int]) -> BatchAxis:
            return BatchAxis(axis.dim, shape[axis.dim] // (batch.size * axis.run))

        self.input_axes = {name: general(axis, tensors[name].shape) for name, axis in batch.axes.items()}
        for name, op in program.inputs.items():  # the model may read no more than the shape of an input
            if not op.outputs() and tensors[name].shape[seed.dim : seed.dim + 1] == (batch.size,):
                self.input_axes[name] = BatchAxis(seed.dim)
        for index in self.outputs:
            if axis := batch.analysis.samples.axis(ref := program.outputs[index]):
                self.output_axes[index] = general(axis, ref.layout.shape)
            elif not self.is_exact and ref.layout.shape[:1] == (batch.size,):  # the trace lost sight of them
                self.output_axes[index] = BatchAxis(0)
        return batch

    def samples_in(self, tensors: Mapping[str, torch.Tensor]) -> int:
        """The number of samples in these inputs, or 1 if the plan does not split the batch."""
        name, rows = self._rows_per_sample
        return tensors[name].shape[self.input_axes[name].dim] // rows if name else 1

    def _blocks_to_skip(self, planned: Call, whole: Sized) -> dict[int, BlockCall]:
        """The blocks that a quick trace can leave out.

        Those are the ones that keep the hidden state's shape, if a trace without them has the same outputs.
        """
        calls = self.trace.calls
        skipped = {
            c.block: c for c in calls if c.given and c.returned and c.given.layout.shape == c.returned.shape
        }
        try:
            quick = self._with_terms(self._twin.trace(planned, skipped))
        except LaplacerError:
            return {}
        return skipped if _outline(quick) == _outline(whole) else {}

    def _with_terms(self, trace: Trace) -> Sized:
        program = trace.program
        finder = Terms(program)
        terms = {
            index: deciding_terms(finder.of(program.outputs[index]), self.is_exact) for index in self.weighed
        }
        divisors = [ref.value for own in terms.values() for term in own for ref, _ in term.divisors]
        return Sized(trace, terms, Totals(program, divisors))

    def sized(self, call: Call, copies: int = 1) -> Sized:
        """The trace for a batch that is the call's, repeated `copies` times."""
        shapes = {name: list(tensor.shape) for name, tensor in call.tensors.items()}
        shapes |= {name: axis.resized(shapes[name], 1, copies) for name, axis in self.input_axes.items()}
        key = repr([shapes.get(name, leaf) for name, leaf in call.leaves.items()])
        if key not in self._sized:
            empty = {name: meta_input(shapes[name], tensor.dtype) for name, tensor in call.tensors.items()}
            self._sized[key] = self._with_terms(self._twin.trace(call.with_tensors(empty), self._skipped))
            if len(self._sized) > _MOST_SIZES:
                self._sized.popitem(last=False)
        return self._sized[key]


def _only_counts_labels(term: Term, program: Program) -> bool:
    is_count = [ref.value.producer not in program.ops and not ref.value.is_state for ref, _ in term.divisors]
    return term.divisor == 1 and is_count == [True]


def _outline(sized: Sized) -> object:
    outputs = [x.layout[::2] if isinstance(x, Ref) else x for x in sized.trace.program.outputs]
    terms = [
        (t.entries, t.divisor, len(t.divisors), t.has_samples) for own in sized.terms.values() for t in own
    ]
    return outputs, terms, [op.args[0].layout[::2] for op in sized.trace.cuts.values()]
