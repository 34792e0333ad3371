"""A rank's stages under one of `torch.distributed.pipelining`'s schedules."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from laplacer.runtime.engines.mesh import Mesh, summed
from laplacer.runtime.engines.settings import Settings, Stage

Forward = Callable[..., Any]  # from a stage, a micro-batch's number and the hidden state that it received
Buffer = Callable[[int, int], torch.Tensor]  # an empty hidden state at a stage's start, for a micro-batch

_SCHEDULES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
}


class Pipeline:
    def __init__(
        self, model: torch.nn.Module, settings: Settings, mesh: Mesh, forward: Forward, buffer: Buffer
    ) -> None:
        self.model, self.mesh, self.forward, self.buffer = model, mesh, forward, buffer
        self._settings = settings
        self._schedule: Any = None
        self._stages = [stage for stage in settings.stages if stage.rank == mesh.pipeline_rank]
        # NCCL needs all of a group's ranks in its first call.
        summed(torch.zeros(1, device=mesh.device), mesh.pipeline)

    def step(self) -> None:
        """Run all forward and backward passes. The last stage's loss is already weighted."""
        settings = self._settings
        if self._schedule is None:
            stages = [_LateBuffers(self, stage, len(settings.stages)) for stage in self._stages]
            kind = getattr(pipelining, _SCHEDULES[settings.schedule])
            given = stages[0] if settings.schedule in ("gpipe", "1f1b") else stages
            self._schedule = kind(
                given, settings.microbatches, loss_fn=lambda loss, _: loss, scale_grads=False
            )
        numbers = torch.arange(settings.microbatches, device="cpu")
        self._schedule.step(number=numbers, target=numbers, return_outputs=False)

    def evaluate(self) -> list[Any]:
        """The last stage's results for each micro-batch, and none on other ranks."""
        results, group, ranks = [], self.mesh.pipeline, self._settings.pipeline
        for number in range(self._settings.microbatches):
            for stage in self._stages:
                received = [self.buffer(stage.number, number)] if stage.number else []
                for hidden in received:
                    dist.recv(hidden, group=group, group_src=(stage.rank - 1) % ranks)
                result = self.forward(stage, number, *received)
                if stage.is_last:
                    results.append(result)
                else:
                    dist.send(result, group=group, group_dst=(stage.rank + 1) % ranks)
        return results


class _StageModule(torch.nn.Module):
    """One stage, as a schedule calls it.

    It has no submodules, so the schedule leaves sharding alone: a rank's stages share one root.
    """

    def __init__(self, pipeline: Pipeline, stage: Stage) -> None:
        super().__init__()
        self._pipeline, self._stage = pipeline, stage

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
        # The schedule runs a backward pass even where all weights are frozen.
        return self._pipeline.forward(self._stage, int(number), *received).requires_grad_()

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        return (weight for weight in self._pipeline.model.parameters() if not weight.is_meta)


class _LateBuffers(pipelining.PipelineStage):
    """Holds a receive buffer only while its micro-batch is in flight, and takes any shape for each."""

    def __init__(self, pipeline: Pipeline, stage: Stage, count: int) -> None:
        mesh, self._buffer = pipeline.mesh, pipeline.buffer
        # With examples, the schedule makes no pass of its own to find the shapes.
        example = (torch.empty(1, device="meta", requires_grad=True),)
        module, inputs = _StageModule(pipeline, stage), example if stage.number else ()
        super().__init__(module, stage.number, count, mesh.device, inputs, example, group=mesh.pipeline)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        for info in self.args_recv_info[fwd_chunk_id]:
            info.buffer = self._buffer(self.stage_index, fwd_chunk_id)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        for info in self.args_recv_info[fwd_chunk_id]:
            info.buffer = None
        return output

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        for info in self.grad_recv_info[bwd_chunk_id]:
            info.buffer = self._buffer(self.stage_index + 1, bwd_chunk_id)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        for info in self.grad_recv_info[bwd_chunk_id]:
            info.buffer = None
        # Only dense tensors can be sent.
        self.bwd_cache[bwd_chunk_id] = tuple(
            g if g is None else g.contiguous() for g in self.bwd_cache[bwd_chunk_id]
        )
