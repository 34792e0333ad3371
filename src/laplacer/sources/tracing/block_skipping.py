"""Tracing only the ends of a run of equal blocks. The others hand their input on, and are copied afterwards.

A block is skipped only if it would do what the run's second block did: it has the same modules, the same
values in all attributes that the second one read, and is called in the same way with the same arguments.
"""

import sys
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.attribute_reads import EVERY, Reads
from laplacer.sources.tracing.calls import state_names
from laplacer.sources.tracing.program import TensorLayout
from laplacer.sources.tracing.python_objects import MISSING
from laplacer.sources.tracing.shared_memory import sharing_sets
from laplacer.sources.tracing.torch_internals import TABLES, global_hooks, gradient_hooks
from laplacer.sources.tracing.trees import PLAIN, Structure, flatten

# The first and the last block differ from the others, in their gradients. Their neighbours are compared.
_TRACED_AT_EACH_END = 2
_SHORTEST_RUN = 2 * _TRACED_AT_EACH_END + 2


class _Call(NamedTuple):
    leaves: list[Any]
    structure: Structure
    context: Hashable  # such as a checkpoint around the call


class BlockRun:
    """Neighbours in a list of modules that look alike, during one trace."""

    def __init__(self, blocks: dict[str, torch.nn.Module]) -> None:
        self.paths, self._blocks = list(blocks), list(blocks.values())[1:-1]
        self.skipped = 0
        self._call: _Call | None = None  # what each block must get, to be a copy of the second
        self._output: Any = None

    @contextmanager
    def skipping(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place, block in enumerate(self._blocks):
                vars(block)["forward"] = partial(self._forward, place, block.forward)
                stack.callback(vars(block).pop, "forward")
            yield

    def _forward(self, place: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        paths, structure = flatten((args, kwargs))
        call = _Call([leaf for _, leaf in paths], structure, _context())
        is_end, is_over = place in (0, len(self._blocks) - 1), self.skipped == len(self._blocks) - 2
        if place == self.skipped + 1 and self._call and _is_same(call, self._call):
            if not is_end:
                self.skipped += 1
                return self._output
            self._call = None
        elif self.skipped and not (is_end and is_over and self._call is None):  # a checkpoint reruns the ends
            raise LaplacerError(f"{self.paths[place + 1]} is not called as the blocks before it are.")
        output = forward(*args, **kwargs)
        if not self.skipped:
            self._call, self._output = None if place else _next_call(call, output), output
        return output

    def were_copies(self, reads: Reads) -> bool:
        """Whether all blocks agree with the second one in each attribute that it read."""
        if self._call is not None:  # the call after the skipped ones never came
            return False
        for first, *others in zip(*(block.modules() for block in self._blocks[:-1]), strict=True):
            read = reads.get(id(first), (EVERY,))
            names = {name for each in (first, *others) for name in vars(each)} if EVERY in read else read
            for name in set(names).difference(TABLES):
                own = vars(first).get(name, MISSING)
                if not all(_is_same(own, vars(other).get(name, MISSING)) for other in others):
                    return False
        return True


def block_runs(model: torch.nn.Module) -> list[BlockRun]:
    """The runs of equal blocks that are long enough to skip some of. None lies inside another."""
    shared = {tensor for tensor, names in state_names(model).items() if len(names) > 1}
    shared.update(*sharing_sets(model))
    runs, pending = list[BlockRun](), [] if any(global_hooks()) else [("", model)]
    for path, module in pending:
        children = [(f"{path}.{name}".lstrip("."), child) for name, child in module.named_children()]
        if not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) or len(module) != len(children):
            pending += children
            continue
        for outline, alike in groupby(children, lambda child: _outline(child[1], shared)):
            if len(blocks := dict(alike)) >= _SHORTEST_RUN and outline:
                runs.append(BlockRun(blocks))
            else:
                pending += blocks.items()
    return runs


def _outline(block: torch.nn.Module, shared: Container[torch.Tensor]) -> object:
    """A block's kinds of module and the layouts of its state, or `None` if it cannot be skipped."""
    state = [*block.named_parameters(), *block.named_buffers()]
    if (
        not state
        or "forward" in vars(block)
        or any(each in shared or gradient_hooks(each) for _, each in state)
    ):
        return None
    kinds = tuple((path, type(module)) for path, module in block.named_modules())
    return kinds, tuple((name, TensorLayout.of(each), each.requires_grad) for name, each in state)


def _context() -> Hashable:
    """The lines of code that led to this call, and the modes that they may have set."""
    lines, frame = [], sys._getframe().f_back
    while frame:
        lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return tuple(lines), torch.is_grad_enabled(), autocast


def _next_call(call: _Call, output: Any) -> _Call | None:
    """The call that the next block should get: this one, with the output in place of the input.

    It is `None` unless the output can stand for the input.
    """
    results = [leaf for _, leaf in flatten(output)[0] if leaf is not None]
    if len(results) != 1 or not call.leaves:
        return None
    (hidden, *others), result = call.leaves, results[0]
    if not (isinstance(hidden, torch.Tensor) and isinstance(result, torch.Tensor)):
        return None
    if (TensorLayout.of(hidden), hidden.requires_grad) != (TensorLayout.of(result), result.requires_grad):
        return None
    are_fixed = (
        not each.requires_grad if torch.is_tensor(each) else isinstance(each, PLAIN) for each in others
    )
    return call._replace(leaves=[result, *others]) if all(are_fixed) else None


def _is_same(first: Any, second: Any) -> bool:
    """Plain values, containers and single layers count by what they hold, and all else by identity."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, torch.nn.Module) and not list(first.children()):
        return _is_same(vars(first), vars(second))
    if isinstance(first, dict):
        return _is_same(list(first.items()), list(second.items()))
    if isinstance(first, (Structure, set, frozenset, *PLAIN)):
        return bool(first == second)
    return isinstance(first, Sequence) and len(first) == len(second) and all(map(_is_same, first, second))
