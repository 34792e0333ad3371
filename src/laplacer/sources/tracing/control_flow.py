"""Ops that hold functions, such as `torch.cond`, traced as the plain ops inside them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.torch_internals import COMPOSITE_KERNEL, HigherOrderOperator, tree_map

BOTH_BRANCHES = "both branches of a torch.cond"
ONE_PASS = "one pass of a while_loop whose length is data-dependent"
MAX_PASSES = 10_000

Function = Callable[..., Any]


@contextmanager
def inlined_control_flow(recorder: Recorder) -> Iterator[None]:
    """While tracing, nothing is compiled, and these ops call their functions in Python."""

    def call(op: HigherOrderOperator, *args: Any, **kwargs: Any) -> Any:
        match op.name():
            case "cond":
                return _cond(recorder, *args)
            case "while_loop":
                return _while_loop(recorder, *args)
            case "scan":
                return _scan(*args, **kwargs)
        if plain := op.py_kernels.get(COMPOSITE_KERNEL):
            return plain(*args, **kwargs)
        raise LaplacerError(f"the op {op.name()} holds a graph that cannot be opened. Use plain tensor ops.")

    with torch.compiler.set_stance("force_eager"), patch.object(HigherOrderOperator, "__call__", call):
        yield


def _cond(recorder: Recorder, test: Any, if_true: Function, if_false: Function, operands: Any = ()) -> Any:
    """Both branches count, since the weights and gradients of both need a place."""
    if isinstance(test, int):
        return (if_true if test else if_false)(*operands)
    with recorder.assuming(BOTH_BRANCHES):
        test = test if isinstance(test, torch.Tensor) else torch.scalar_tensor(test, dtype=torch.bool)
        choice = test.bool().reshape(())
        return tree_map(lambda a, b: _either(choice, a, b), if_true(*operands), if_false(*operands))


def _either(choice: torch.Tensor, a: Any, b: Any) -> Any:
    """Choose between two branches' results. The choice is as large as the larger one in each dimension."""
    if not isinstance(a, torch.Tensor):
        return None if a is None else torch.sym_max(a, b)
    shape = list(map(torch.sym_max, a.shape, b.shape))

    def grown(tensor: torch.Tensor) -> torch.Tensor:
        padding = [end for size, own in zip(shape, tensor.shape, strict=True) for end in (size - own, 0)]
        is_whole = all(isinstance(end, int) and end == 0 for end in padding)
        return tensor if is_whole else torch.constant_pad_nd(tensor, padding[::-1])

    return torch.where(choice, grown(a), grown(b))


def _while_loop(recorder: Recorder, goes_on: Function, body: Function, carried: Any, fixed: Any = ()) -> Any:
    """Unroll the loop for as long as constants decide whether it goes on."""
    for _ in range(MAX_PASSES):
        test = goes_on(*carried, *fixed)
        known = test.item() if isinstance(test, torch.Tensor) else test
        if not isinstance(known, int):
            with recorder.assuming(ONE_PASS):
                return _cond(
                    recorder, test, lambda *now: tuple(body(*now, *fixed)), lambda *now: now, carried
                )
        if not known:
            return tuple(carried)
        carried = body(*carried, *fixed)
    raise LaplacerError(f"a while_loop has not ended after {MAX_PASSES:,} passes. Make it shorter.")


def _scan(step: Function, carried: Sequence[Any], series: Sequence[Any], additional_inputs: Any = ()) -> Any:
    rows, count = [], len(carried)
    for slices in zip(*series, strict=True):
        results = step(*carried, *slices, *additional_inputs)
        carried = results[:count]
        rows.append(results[count:])
    columns = zip(*rows, strict=True)
    return *carried, *(None if column[0] is None else torch.stack(column) for column in columns)
