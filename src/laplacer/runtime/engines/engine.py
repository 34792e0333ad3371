"""Setting a model up for its strategy, and running a step or an evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.checks import CheckedKind, Checks
from laplacer.runtime.engines.generation import generated, prompt_call
from laplacer.runtime.engines.gradients import GradientSums, zero_gradients_from
from laplacer.runtime.engines.hidden_states import loss_in
from laplacer.runtime.engines.lending import slots_by_block
from laplacer.runtime.engines.loading import loader
from laplacer.runtime.engines.mesh import Mesh, broadcast, summed
from laplacer.runtime.engines.optimizer_guard import guarding_optimizers
from laplacer.runtime.engines.outputs import joined_outputs
from laplacer.runtime.engines.parts import Parts, cut_batch
from laplacer.runtime.engines.passes import Passes
from laplacer.runtime.engines.pipeline import Pipeline
from laplacer.runtime.engines.settings import Settings, Stage
from laplacer.runtime.engines.sharding import Root, Sharding, own_weights, without_exposed_blocks
from laplacer.runtime.engines.stages import planned_call, stage_uses
from laplacer.runtime.engines.state import State
from laplacer.runtime.engines.tensor_parallel import TensorParallel, chunk
from laplacer.runtime.engines.twin import Twin
from laplacer.runtime.matching import state_devices
from laplacer.runtime.stored_weights import Weights
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Value
from laplacer.sources.tracing.torch_internals import is_view
from laplacer.sources.tracing.trees import flatten

_applied = WeakSet[torch.nn.Module]()


class Engine:
    """A model that is set up for its strategy on this rank."""

    # Of the call that is running:
    _kind: CheckedKind
    _parts: Parts
    _loss: torch.Tensor
    _scale: torch.Tensor | float

    def __init__(
        self,
        model: torch.nn.Module,
        settings: Settings,
        devices: Sequence[torch.device],
        weights: Weights | None,
        timeout: float,
    ) -> None:
        """Check the model against the plan, and then spread it out. A refusal leaves the model untouched."""
        if model in _applied:
            raise LaplacerError("this model already runs under a strategy. Build it again for another plan.")
        state_devices(model, settings.plan)  # refuses a plan for another model
        is_checkpointed = any(vars(module).get("gradient_checkpointing") for module in model.modules())
        if is_checkpointed and (settings.pipeline > 1 or settings.sequence_parallel):
            raise LaplacerError(
                "the model's own gradient checkpointing does not work across stages or with sequence "
                "parallelism. Call gradient_checkpointing_disable(), and place with strategy.recompute."
            )
        self.settings, self.twin, load = settings, Twin(model, settings), loader(model, weights)
        planned = partial(planned_call, model, settings)
        uses = stage_uses(self.twin.trace(planned()), settings) if settings.pipeline > 1 else []
        self.mesh = mesh = Mesh(settings, devices, timeout)
        self._tensor = tensor = TensorParallel(model, settings, mesh)
        self.state = state = State(model, settings, mesh, tensor.split, uses)
        slots, self._root = slots_by_block(model, settings), Root(model)
        block_weights = own_weights(slots)
        if settings.is_sharded and settings.pipeline * settings.tensor == 1:
            with suppress(LaplacerError):  # the first call is checked in any case
                block_weights = without_exposed_blocks(self.twin.trace(planned()), block_weights, settings)
        self._checks = Checks(model, self.twin, settings, state, tensor, block_weights)
        self._sums, self._sharding = GradientSums(state, settings, mesh), Sharding(self._root, settings, mesh)
        self._passes = Passes(model, settings, mesh, tensor, slots)

        with guarding_optimizers(model, is_spread=mesh.weights is not None or settings.pipeline > 1):
            state.empty()
            ignored = {
                state[name]
                for name, entry in state.entries.items()
                if entry.is_parameter and not (name in state.held and entry.is_sharded)
            }
            blocks = [block for block, names in block_weights.items() if names <= state.held.keys()]
            self._sharding.install(blocks, ignored)
            load(state)
        tensor.install()
        self._passes.install()
        is_piped = settings.pipeline > 1
        self._pipeline = Pipeline(model, settings, mesh, self._forward, self._buffer) if is_piped else None
        _applied.add(model)

    def step(self, call: Call, own_share: bool, scale: torch.Tensor | float) -> torch.Tensor:
        """Adds to the gradients those of `scale` times the loss, and returns the loss."""
        mesh, sums, sharding = self.mesh, self._sums, self._sharding
        with self._running(call, True, own_share), ExitStack() as stack:
            self._loss, self._scale = torch.zeros((), dtype=torch.float64, device=mesh.device), scale
            shares, count = self._kind.shares, len(self._parts.own)
            stack.enter_context(sums.step(shares.partial))
            stack.enter_context(self._passes.working.step())
            stack.enter_context(loss_parallel() if shares.splits_loss else nullcontext())
            if self._pipeline:
                sharding.before_pass(is_last=False)
                self._pipeline.step()
                sharding.reduce()
            for number in () if self._pipeline else range(count):
                sharding.before_pass(is_last=number == count - 1)
                loss = self._forward(self.settings.stages[0], number)
                with sums.overlapped() if number == count - 1 else nullcontext():
                    loss.backward()
            stack.close()
            self._share_buffers()
            layout = self._kind.calls.trace.program.outputs[self._kind.calls.outputs[0]].layout
            return summed(summed(self._loss, mesh.data), mesh.pipeline).to(layout.dtype).view(layout.shape)

    def evaluate(self, call: Call, own_share: bool) -> Any:
        with self._running(call, False, own_share):
            stage, numbers = self.settings.stages[0], range(len(self._parts.own))
            results = (
                self._pipeline.evaluate() if self._pipeline else [self._forward(stage, n) for n in numbers]
            )
            self._share_buffers()
            return joined_outputs(results, self._kind.calls, self._parts, self.settings, self.mesh, own_share)

    def generate(self, options: dict[str, Any], own_share: bool) -> Any:
        model, settings = self._root.model, self.settings
        call = prompt_call(model, settings, options)

        def generate(part: dict[str, Any], seed: int) -> Any:
            return self._root(partial(self._passes.generate, self._kind, part, seed))

        with self._checked(call, False), self._passes.working.step():
            # One new token has no positions to share out.
            self._tensor.shares = self._kind.shares._replace(by_position=False)
            return generated(generate, call, options, model.generation_config, settings, self.mesh, own_share)

    @contextmanager
    def _checked(self, call: Call, training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(training))
            stack.enter_context(torch.autocast(self.mesh.device.type, enabled=False))
            stack.enter_context(self.mesh.watching("during a step" if training else "during an evaluation"))
            self._kind = kind = self._checks.kind_of(call, training)
            stack.callback(self._sharding.reshard)
            self._tensor.shares, self._tensor.is_random = kind.shares, kind.calls.is_random
            yield

    @contextmanager
    def _running(self, call: Call, training: bool, own_share: bool) -> Iterator[None]:
        with self._checked(call, training), ExitStack() as stack:
            kind = self._kind
            self._parts = cut_batch(call, kind.calls, self.settings, self.mesh, own_share, self._fetch)
            stack.callback(delattr, self, "_parts")
            if kind.shares.by_position and (given := self._parts.own[0].trace.calls[0].given):
                self._tensor.length = given.layout.shape[1]
            yield

    def _fetch(self, value: Value) -> torch.Tensor:
        return self.state[value.names[0]] if value.constant is None else value.constant

    def _forward(self, stage: Stage, number: int, *received: torch.Tensor) -> Any:
        return self._root(partial(self._inside_root, stage, number), *received)

    def _inside_root(self, stage: Stage, number: int, *received: torch.Tensor) -> Any:
        """Run a stage's forward pass.

        It returns the hidden state to send on. The last stage returns the weighted loss, or in evaluation the
        leaves of the model's outputs.
        """
        part, calls = self._parts.own[number], self._kind.calls
        result = self._passes.run(self._kind, stage, part, *received)
        if not stage.is_last:
            shape, dtype = self._boundary(stage.number + 1, number)
            if list(result.shape) != shape:
                raise LaplacerError(
                    f"stage {stage.number} made {tuple(result.shape)}, where its trace has {shape}."
                )
            result = result.to(dtype).contiguous()
            return result.clone() if is_view(result) else result  # a schedule detaches it in place
        if not calls.training:
            return [leaf for _, leaf in flatten(result)[0]]
        loss = loss_in(result, self.settings.plan.graph_info.get("loss_index", 0))
        loss = (loss.full_tensor() if isinstance(loss, DTensor) else loss).sum()
        if weight := part.weights.get(calls.outputs[0], 1.0):
            self._loss += loss.detach().double() * weight
        weighed = loss * weight * self._scale
        if not weight:
            zero_gradients_from(weighed)
        return weighed

    def _boundary(self, stage: int, number: int) -> tuple[list[int], torch.dtype]:
        """The shape and dtype of the hidden state with which a stage begins, for one micro-batch."""
        layout = self._parts.own[number].trace.cuts[stage].args[0].layout
        shape, is_inside = (
            list(layout.shape),
            0 < self.settings.stages[stage].blocks.start < len(self.settings.blocks),
        )
        if self._kind.shares.by_position and is_inside:
            shape[1] = len(chunk(shape[1], self.settings.tensor, self.mesh.tensor_rank))
        return shape, layout.dtype

    def _buffer(self, stage: int, number: int) -> torch.Tensor:
        shape, dtype = self._boundary(stage, number)
        return torch.empty(shape, dtype=dtype, device=self.mesh.device)

    @torch.no_grad()
    def _share_buffers(self) -> None:
        """Copy the first replica's running statistics to the others, as DistributedDataParallel does."""
        for name, entry in self.state.held.items() if self.mesh.data is not None else ():
            if name in self._kind.calls.changed and not entry.is_parameter:
                self.state[name].copy_(broadcast(self.state[name].contiguous(), self.mesh.data, 0))
