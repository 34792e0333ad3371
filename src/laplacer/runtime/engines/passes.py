"""One forward pass of one stage: the model's own `forward`, with the other stages' blocks left out."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.arguments import hidden_in, hidden_of, result_with, with_hidden, wrap_forward
from laplacer.runtime.engines.checks import CheckedKind
from laplacer.runtime.engines.lending import Slot, WorkingWeights, lent
from laplacer.runtime.engines.mesh import Mesh
from laplacer.runtime.engines.parts import Part
from laplacer.runtime.engines.randomness import own_stream, reseed
from laplacer.runtime.engines.recomputation import KeptSums, recomputed
from laplacer.runtime.engines.settings import Settings, Stage
from laplacer.runtime.engines.shares import gathering_modules
from laplacer.runtime.engines.tensor_parallel import TensorParallel
from laplacer.runtime.engines.twin import Trace
from laplacer.sources.tracing.torch_internals import PARAMETERS, is_view


class _StageEndError(Exception):
    """Leaves the model's `forward` where a stage ends."""


@dataclass
class _Pass:
    kind: CheckedKind
    stage: Stage
    trace: Trace
    seed: int
    hidden: torch.Tensor | None  # the one received, and then the one to send


class Passes:
    def __init__(
        self,
        model: torch.nn.Module,
        settings: Settings,
        mesh: Mesh,
        tensor: TensorParallel,
        slots: dict[int | None, list[Slot]],
    ) -> None:
        self._model, self._settings, self._device, self._tensor = model, settings, mesh.device, tensor
        self._slots = slots
        self._pass: _Pass | None = None
        self._weights = {block: [s for s in own if s.table == PARAMETERS] for block, own in slots.items()}
        self.working = WorkingWeights([slot for own in slots.values() for slot in own], settings)

    def install(self) -> None:
        """After `fully_shard`, so that stages begin and end outside its hooks."""
        settings, is_compiled = self._settings, _is_compiled(self._model, self._settings)
        for index, block in enumerate(map(self._model.get_submodule, settings.blocks)):
            if is_compiled:
                vars(block)["forward"] = torch.compile(block.forward)
            wrap_forward(block, partial(self._run_block, index))
            if settings.pipeline > 1 or settings.sequence_parallel:
                block.register_forward_pre_hook(
                    partial(self._before_block, index), prepend=True, with_kwargs=True
                )
                if index == len(settings.blocks) - 1:
                    block.register_forward_hook(self._after_blocks)
        is_gathered_in_half = settings.is_sharded and settings.autocast is not None
        for name, module in self._model.named_modules():
            is_changed = settings.pipeline > 1 or is_gathered_in_half or name == self._tensor.embedding
            if isinstance(module, torch.nn.Embedding) and is_changed:
                look_up = partial(self._look_up, name, module.num_embeddings, module.weight.dtype)
                wrap_forward(module, partial(_with_look_up, look_up))
        if settings.pipeline > 1 or settings.tensor > 1 or settings.is_sharded:
            self._model.register_forward_pre_hook(lambda *_: self._running() and None)

    def _running(self) -> _Pass:
        if self._pass is None:
            raise LaplacerError(
                "this model's weights are spread over the ranks, so it runs only through what `apply` "
                "returned. Call that one, or its generate or save_pretrained. For gradient "
                "checkpointing, use the strategy's `recompute`."
            )
        return self._pass

    def run(self, kind: CheckedKind, stage: Stage, part: Part, hidden: torch.Tensor | None = None) -> Any:
        """The hidden state for the next stage, or from the last stage the model's outputs."""
        running = _Pass(kind, stage, part.trace, part.seed, hidden)
        moved = {name: tensor.detach().to(self._device) for name, tensor in part.call.tensors.items()}
        args, kwargs = part.call.with_tensors(moved).arguments()
        with self._during(running, counts=part.size > 0):
            try:
                return self._model(*args, **kwargs)
            except _StageEndError:
                return running.hidden

    def generate(self, kind: CheckedKind, options: dict[str, Any], seed: int) -> Any:
        with self._during(_Pass(kind, self._settings.stages[0], kind.calls.trace, seed, None), counts=True):
            return self._model.generate(**options)  # type: ignore[operator]

    @contextmanager
    def _during(self, running: _Pass, counts: bool) -> Iterator[None]:
        """A pass that only fills a short batch up changes copies of the buffers."""
        self._pass, kind = running, running.kind
        used, dtype = kind.uses[running.stage.number].state, self._settings.autocast
        changed = [slot for own in self._slots.values() for slot in own if slot.name in kind.calls.changed]
        with ExitStack() as stack:
            stack.callback(setattr, self, "_pass", None)
            # All stages start from one seed, so that they agree on what is drawn before the blocks.
            stack.enter_context(own_stream(self._device, running.seed))
            stack.enter_context(
                torch.autocast(self._device.type, dtype, dtype is not None, cache_enabled=False)
            )
            kept = [slot for slot in changed if not (counts and slot.name in used)]
            stack.enter_context(lent(kept, lambda slot: slot.tensor.clone()))
            stack.enter_context(lent(self._weights[None], partial(self._outer_weight, used)))
            yield

    def _outer_weight(self, used: Any, slot: Slot) -> torch.Tensor:
        if self._settings.pipeline > 1 and slot.name not in used:
            return torch.zeros((), dtype=slot.dtype, device=self._device).expand(slot.tensor.shape)
        return self.working(slot) if self.working.are_needed else slot.tensor

    def _run_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run(sums: KeptSums | None = None) -> Any:
            weights = self._weights[index] if self.working.are_needed else ()
            with lent(weights, self.working), self._tensor.in_block(sums):
                return forward(*args, **kwargs)

        if (running := self._pass) is None:  # the model's own checkpoint runs it again
            return run()
        if index not in running.stage.blocks:
            call = running.trace.calls[index]
            return call.result(call.returned and call.returned.empty(self._device))
        if not (self._weights[index] and torch.is_grad_enabled()):
            return run()
        if index in self._settings.recomputed:
            changed = [slot for slot in self._slots[index] if slot.name in running.kind.calls.changed]
            is_selective = running.kind.is_selective
            twice = partial(run, KeptSums() if is_selective else None)
            result = recomputed(twice, hidden_in(args, kwargs), is_selective, changed)
        else:
            result = run()
        # A later write to a view would drop the hook that gathers the weights for the backward pass.
        if self._settings.is_sharded and (hidden := hidden_of(result)) is not None and is_view(hidden):
            return result_with(result, hidden.clone())
        return result

    def _before_block(self, index: int, _: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        running = self._running()
        key = next((call.key for call in running.trace.calls if call.block == index), None)
        if (hidden := hidden_in(args, kwargs, key)) is None:
            return None
        hidden = self._at_boundary(running, index, hidden)
        if index == 0 and self._tensor.shares.by_position and index in running.stage.blocks:
            hidden = self._tensor.own_positions(hidden)
        return with_hidden(args, kwargs, hidden, key)

    def _after_blocks(self, _: torch.nn.Module, __: Any, result: Any) -> Any:
        running, end = self._running(), len(self._settings.blocks)
        if (hidden := hidden_of(result)) is None:
            return None
        if self._tensor.shares.by_position and end - 1 in running.stage.blocks:
            hidden = self._tensor.all_positions(hidden)
        return result_with(result, self._at_boundary(running, end, hidden))

    def _at_boundary(self, running: _Pass, block: int, hidden: torch.Tensor) -> torch.Tensor:
        stage, use = running.stage, running.kind.uses[running.stage.number]
        if block == stage.blocks.start and (received := running.hidden) is not None:
            reseed(self._device, running.seed, stage.number)
            hidden = (
                hidden.copy_(received)
                if use.is_aliased
                else received.clone()
                if use.is_overwritten
                else received
            )
        if block == stage.blocks.stop and not stage.is_last:
            running.hidden = hidden
            raise _StageEndError
        return hidden

    def _look_up(
        self,
        name: str,
        words: int,
        dtype: torch.dtype,
        indices: torch.Tensor,
        table: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        running = self._pass
        if running and running.stage.number and name not in running.kind.uses[running.stage.number].modules:
            return torch.zeros(*indices.shape, table.shape[1], dtype=dtype, device=self._device)
        if name == self._tensor.embedding:
            return self._tensor.look_up(words, indices, table, options.get("padding_idx")).to(dtype)
        return functional.embedding(indices, table, **options).to(dtype)


class _LookUp(TorchFunctionMode):
    """Replaces only the look-up, so that a subclass of `Embedding` still scales or shifts as it does."""

    def __init__(self, replacement: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is functional.embedding else func)(*args, **(kwargs or {}))


def _with_look_up(
    look_up: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with _LookUp(look_up):
        return forward(*args, **kwargs)


def _is_compiled(model: torch.nn.Module, settings: Settings) -> bool:
    if not settings.plan.graph_info.get("compiled"):
        return False
    if settings.is_selective or (settings.pipeline > 1 and settings.schedule == "zero_bubble"):
        warnings.warn(
            "the blocks run eagerly, and so slower than planned: they are not compiled under selective "
            "recomputation or zero_bubble.",
            stacklevel=1,
        )
        return False
    holders = gathering_modules(settings) if settings.tensor > 1 else []
    if looped := [name for name in holders if isinstance(model.get_submodule(name), torch.nn.Sequential)]:
        warnings.warn(
            f"the layers of {looped[0]} run eagerly, and so slower than planned: torch.compile cannot leave "
            "a loop for a split layer. Call them one by one, without torch.nn.Sequential.",
            stacklevel=1,
        )
    return True
