"""A copy of the model on the meta device, which can still be traced once the model itself is spread out."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.hidden_states import (
    float_tensors,
    hidden_in,
    hidden_of,
    result_with,
    with_hidden,
    wrap_forward,
)
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.matching import check_can_run
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import Op, Program, Ref, TensorLayout, Value
from laplacer.sources.tracing.torch_internals import current_dispatch_mode
from laplacer.sources.tracing.trees import Structure, flatten

_MOST_TRACES = 16  # only the latest are kept


class BlockCall(NamedTuple):
    """What a trace saw of one call of a block."""

    block: int
    ops: list[Op]
    key: int | str | None  # of the hidden state among its arguments
    given: Ref | None  # the hidden state
    returned: TensorLayout | None
    structure: Structure  # of its result
    leaves: list[Any]  # of that result, with `returned` for the hidden state and `None` for other tensors

    def result(self, hidden: torch.Tensor | None) -> Any:
        """A result like the block's own that holds `hidden`, for a pass that leaves the block out."""
        return self.structure.fill(hidden if isinstance(leaf, TensorLayout) else leaf for leaf in self.leaves)


@dataclass
class Trace:
    """A forward pass. At the start of each stage but the first, a cut copies the hidden state."""

    program: Program
    calls: list[BlockCall]
    cuts: dict[int, Op]  # by the stage that begins there
    block_of: dict[Op, int] = field(init=False)

    def __post_init__(self) -> None:
        self.block_of = {op: call.block for call in self.calls for op in call.ops}


class Twin:
    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self._original, self._settings, self.model = model, settings, meta_copy(model)
        starts = {stage.blocks.start: stage.number for stage in settings.stages[1:]}
        self._blocks = _Blocks(settings.blocks, starts)
        self._traces: dict[Hashable, Trace] = {}  # steps and evaluations share them
        for index, name in enumerate(settings.blocks):
            wrap_forward(self.model.get_submodule(name), partial(self._blocks.run, index))

    def trace(self, call: Call, skipped: Mapping[int, BlockCall] | None = None) -> Trace:
        """Trace the call. The `skipped` blocks hand their hidden state on unchanged, which is quick."""
        modes = tuple(module.training for module in self._original.modules())
        leaves = {n: (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for n, x in call.leaves.items()}
        key = repr(sorted(leaves.items())), modes, tuple(skipped or ())
        if key not in self._traces:
            for own, mode in zip(self.model.modules(), modes, strict=True):
                own.training = mode
            self._traces[key] = self._traced(call, skipped or {})
            if len(self._traces) > _MOST_TRACES:
                del self._traces[next(iter(self._traces))]
        return self._traces[key]

    def _traced(self, call: Call, skipped: Mapping[int, BlockCall]) -> Trace:
        blocks = self._blocks
        blocks.calls, blocks.cuts = [], {}
        blocks.skipped = {index: known._replace(ops=[], given=None) for index, known in skipped.items()}
        info = self._settings.plan.graph_info
        autocast = Autocast(self._settings.autocast, info.get("autocast_rules", "cuda"))
        # With no answers, a Hugging Face model builds its masks, as it must for some batches.
        program = capture(self.model, replace(call, autocast=autocast, mask_answers=[]), training=False)
        check_can_run(self.model, program.assumptions())
        program.reads = {}
        return Trace(program, blocks.calls, blocks.cuts)


class _Blocks:
    """Notes the blocks' calls.

    It holds no earlier trace, since tracing inspects all that a model can reach.
    """

    def __init__(self, names: list[str], starts: dict[int, int]) -> None:
        self._names, self._starts = names, starts
        self.calls, self.cuts, self.skipped = list[BlockCall](), dict[int, Op](), dict[int, BlockCall]()

    def run(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recorder: Any = current_dispatch_mode()
        if not hasattr(recorder, "modules") or recorder.modules[-1] != self._names[index]:
            return forward(*args, **kwargs)  # called past its hooks, so it is no block of its own
        values = {key: recorder.ref(tensor).value for key, tensor in float_tensors(args, kwargs).items()}
        key = next((key for key, value in values.items() if _is_made_from_weights(value)), None)
        if index in self._starts and (hidden := hidden_in(args, kwargs, key)) is not None:
            args, kwargs = with_hidden(args, kwargs, self._cut(index, hidden, recorder), key)
        first, hidden = len(recorder.ops), hidden_in(args, kwargs, key)
        given = None if hidden is None else recorder.ref(hidden)
        if (known := self.skipped.get(index)) and known.returned and hidden is not None:
            result = known.result(hidden.to(known.returned.dtype))
        else:
            result = forward(*args, **kwargs)
        (paths, structure), made = flatten(result), hidden_of(result)
        layout = None if made is None else TensorLayout.of(made)
        leaves = [layout if x is made else None if isinstance(x, torch.Tensor) else x for _, x in paths]
        self.calls.append(BlockCall(index, recorder.ops[first:], key, given, layout, structure, leaves))
        if index + 1 == len(self._names) and index + 1 in self._starts and made is not None:
            return result_with(result, self._cut(index + 1, made, recorder))
        return result

    def _cut(self, block: int, hidden: torch.Tensor, recorder: Any) -> torch.Tensor:
        copied = hidden.clone()
        self.cuts[self._starts[block]] = recorder.ops[-1]
        return copied


def _is_made_from_weights(value: Value) -> bool:
    """Whether the value depends on a weight. The hidden state does, and masks and positions do not."""
    pending, seen = [value.producer], set()
    while pending:
        if (op := pending.pop()) and op not in seen:
            seen.add(op)
            if any(read.is_parameter for read in op.reads()):
                return True
            pending += [read.producer for read in op.reads()]
    return False


def meta_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of the model on the meta device. It shares Hugging Face configs, so later changes count."""
    configs = [
        vars(module).get(name) for module in model.modules() for name in ("config", "generation_config")
    ]
    memo: dict[int, Any] = {id(config): config for config in configs if hasattr(config, "to_dict")}
    for tensor in state_names(model):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[id(tensor)] = torch.nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # each object fails in its own way
        raise LaplacerError(
            f"a strategy needs a copy of {type(model).__name__} without its weights, and copy.deepcopy "
            f"failed: {error}. Keep what cannot be copied outside the model."
        ) from error


def meta_input(shape: Any, dtype: torch.dtype | str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype, device="meta")
