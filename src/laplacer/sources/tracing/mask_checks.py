"""transformers looks at a batch's values: without padding or packed sequences, attention needs no mask.

On fake tensors it skips these checks, and builds the mask. A trace answers them as a real run would.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.aten_calls import flat_results, tensors_in
from laplacer.sources.tracing.program import INPUT, SYMBOLIC, MaskCheck, Op, Ref
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.replay import conform, run_op, view
from laplacer.sources.tracing.torch_internals import FakeTensor, disable_dispatch_modes

# Each asks whether all entries are as in a plain batch, so "no" is right for any batch.
_CHECKS = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa", "find_packed_sequence_indices")
_ASKS_IF_TRACED = ("is_tracing", "is_torchdynamo_exporting")
_MOST_TOKENS = 2**27  # a check works on real tensors, which take up to 3 GB for this many


@contextmanager
def answering_mask_checks(
    recorder: Recorder, inputs: Mapping[str, torch.Tensor], given: Sequence[bool] | None
) -> Iterator[list[MaskCheck]]:
    """Yields the checks that depend on `inputs`. They are answered from those, or else by `given` in turn."""
    checks: list[MaskCheck] = []
    masking = sys.modules.get("transformers.masking_utils")

    def decide(condition: torch.Tensor) -> bool:
        if (check := _check_of(recorder.ref(condition))) is None:
            return False
        if not check.inputs:
            return evaluate(check, inputs)
        answer = evaluate(check, inputs) if given is None else any(given[len(checks) :][:1])
        checks.append(replace(check, answer=answer))
        return answer

    def as_in_a_real_run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        is_fake = all(isinstance(tensor, FakeTensor) for tensor in tensors)
        if not (is_fake and all(_check_of(recorder.ref(tensor)) for tensor in tensors)):
            return function(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(patch.object(recorder, "decide", decide))
            for name in filter(partial(hasattr, masking), _ASKS_IF_TRACED):
                stack.enter_context(patch.object(masking, name, lambda *_: False))
            return function(*args, **kwargs)

    with ExitStack() as stack:
        for name in filter(partial(hasattr, masking), _CHECKS):
            wrapped = partial(as_in_a_real_run, getattr(masking, name))
            stack.enter_context(patch.object(masking, name, wrapped))
        yield checks


def evaluate(check: MaskCheck, inputs: Mapping[str, torch.Tensor]) -> bool:
    """Answer the check from the inputs' values. Inputs without values are taken for a plain batch."""
    if any(inputs[name].is_meta or isinstance(inputs[name], FakeTensor) for name in check.inputs):
        return True
    largest = max((value.layout.numel for op in check.ops for value in op.outputs()), default=0)
    if largest > _MOST_TOKENS:
        raise LaplacerError(
            f"its batch has {largest:,} tokens, and a mask is checked for at most {_MOST_TOKENS:,}. "
            "Use a smaller batch_size or sequence_length."
        )
    with disable_dispatch_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        tensors = {value: conform(inputs[name].cpu(), value.layout) for name, value in check.inputs.items()}
        for op in check.ops:
            run_op(op, tensors, torch.device("cpu"))
        return bool(view(check.condition, tensors))


def _check_of(condition: Ref) -> MaskCheck | None:
    """The ops that work a condition out, or `None` unless the inputs alone decide it.

    Weights and buffers do not count, since they may be on other ranks.
    """
    check, done = MaskCheck(condition), set[Op]()
    pending = [condition.value]
    while pending:
        op = pending[-1].producer
        if op is None or op.is_random or op.assumes or op.changes or _is_symbolic(op):
            return None
        if waiting := [value for value in op.reads() if value.producer not in done]:
            pending += waiting
            continue
        value = pending.pop()
        if op.kind == INPUT:
            check.inputs[op.name.removeprefix(f"{INPUT}/")] = value
        elif op not in done:  # a copy, since tidying drops the results that the program does not use
            check.ops.append(replace(op))
        done.add(op)
    return check


def _is_symbolic(op: Op) -> bool:
    sizes = [(ref.layout[:2], ref.offset) for ref in op.refs()] + [out.layout[:2] for out in op.outputs()]
    return any(isinstance(item, SYMBOLIC) for item in flat_results([op.args, *op.kwargs.values(), sizes]))
