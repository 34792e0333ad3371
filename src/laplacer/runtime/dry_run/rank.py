"""One step of one rank: `apply`, a forward and a backward pass, and the optimizer's update."""

import gc
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from laplacer.problem import Plan
from laplacer.problem.batch_facts import batch_facts
from laplacer.problem.strategy_results import MemoryParts
from laplacer.runtime.dry_run.allocations import ACTIVATIONS, ON_HOST, OPTIMIZER, WEIGHTS, Allocations
from laplacer.runtime.dry_run.cuda_kernels import as_on_cuda
from laplacer.runtime.dry_run.fake_device import FakeDevice
from laplacer.runtime.dry_run.fake_group import fake_job
from laplacer.runtime.engines import engine
from laplacer.runtime.engines.lending import local
from laplacer.runtime.engines.model import ParallelModel
from laplacer.runtime.engines.twin import Twin, meta_copy
from laplacer.runtime.entry import apply
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.weights import put
from laplacer.sources.tracing.calls import Call, state_names

_MOST_BUFFER_ENTRIES = 2**16  # of those that keep values, such as a loss's weights for its classes
_OPTIMIZERS: dict[str, Any] = {  # on CUDA, `foreach` is the default
    "sgd": partial(torch.optim.SGD, foreach=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9, foreach=True),
    "rmsprop": partial(torch.optim.RMSprop, foreach=True),
    "adagrad": partial(torch.optim.Adagrad, foreach=True),
    "adam": partial(torch.optim.Adam, foreach=True),
    "adamw": partial(torch.optim.AdamW, foreach=True),
    "fused_adam": partial(torch.optim.Adam, fused=True),
    "fused_adamw": partial(torch.optim.AdamW, fused=True),
}


class RankRun(NamedTuple):
    memory: MemoryParts  # at the peak
    traffic: Counter[tuple[str, tuple[int, ...]]]  # bytes, by the kind of collective and its group's ranks


@contextmanager
def one_twin() -> Iterator[None]:
    """Let the ranks that run inside share one `Twin`, since they would all make the same traces."""
    twins: list[Twin] = []

    def first(*args: Any) -> Twin:
        twins[:] = twins or [Twin(*args)]
        return twins[0]

    with patch.object(engine, "Twin", first):
        yield


def run_rank(model: torch.nn.Module, call: Call, plan: Plan, rank: int, count: int) -> RankRun:
    """Run one step as that rank of `count`. `model` is left as it is, and may be on the meta device."""
    device, info = FakeDevice(), plan.graph_info
    memory, call = device.memory, call.with_tensors({n: _with_values(n, t) for n, t in call.tensors.items()})
    memory.name(call.tensors.values(), ON_HOST)
    model = _with_fake_weights(model, device)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*under float16 autocast")
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(fake_job(rank, count))
        if info.get("compiled"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(memory.following_resizes())
        stack.enter_context(device)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        placed = apply(model, plan, ["cpu"] * count)
        for name, received in list(model.named_buffers(remove_duplicate=False)):
            if not received.is_meta:  # what the first rank sent has no values
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, buffers[name])
        weights = [weight for weight in placed.parameters() if not weight.is_meta]
        memory.name(_pieces([*weights, *placed.buffers()]), WEIGHTS)
        trained = [weight for weight in weights if weight.requires_grad and info["training"]]
        optimizer = _started_optimizer(info["optimizer"], trained, memory) if trained else None
        gc.collect()
        memory.start()
        device.collectives.nbytes.clear()

        with as_on_cuda(info.get("autocast_rules", "cuda")):
            _call(placed, model, call)
        memory.name_gradients(_pieces(weight.grad for weight in trained))
        if plan.strategy and plan.strategy.offload:  # the host has the shards, and updates them
            slots = [each for own in optimizer.state.values() for each in own.values()] if optimizer else []
            memory.name(_pieces([*weights, *(weight.grad for weight in trained), *slots]), ON_HOST)
        elif optimizer:
            memory.kind_of_new = OPTIMIZER
            optimizer.step()
        traffic = Counter[tuple[str, tuple[int, ...]]]()
        for (kind, group), nbytes in device.collectives.nbytes.items():
            traffic[kind, tuple(dist.get_process_group_ranks(group))] += nbytes
        return RankRun(memory.peak(), traffic)


def _call(placed: PlacedModel, model: torch.nn.Module, call: Call) -> None:
    info, facts = placed.plan.graph_info, batch_facts(placed.plan.graph_info)
    if (
        isinstance(placed, ParallelModel)
        and not info["training"]
        and facts
        and (facts.dim, facts.copies) == (0, 1)
    ):
        placed.own_share = True  # or else every rank would gather the outputs of all replicas
        call = call.with_tensors({name: t[: len(t) // placed.replicas] for name, t in call.batched.items()})
    args, kwargs = call.arguments()
    if generates(placed.plan, model):
        placed.generate(
            *args, **kwargs | {"use_cache": True}, max_new_tokens=1, do_sample=False, pad_token_id=1
        )
    else:
        (placed.step if info["training"] else placed)(*args, **kwargs)


def generates(plan: Plan, model: torch.nn.Module) -> bool:
    is_supported = plan.strategy is not None and plan.strategy.pipeline == 1 and hasattr(model, "generate")
    return is_supported and bool(plan.graph_info.get("new_tokens"))


def _with_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The input on the CPU. One on the meta device gets the values of a batch without padding."""
    if not tensor.is_meta:
        return tensor.detach().cpu()
    if "mask" in name or "weight" in name:
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    untouched = np.zeros(tensor.nbytes, np.uint8)  # the system gives it no memory until it is written to
    return torch.from_numpy(untouched).view(tensor.dtype).view(tensor.shape)


def _with_fake_weights(model: torch.nn.Module, device: FakeDevice) -> torch.nn.Module:
    copy = meta_copy(model)
    for (tensor, names), own in zip(state_names(copy).items(), state_names(model), strict=True):
        if isinstance(tensor, torch.nn.Parameter) or tensor.numel() > _MOST_BUFFER_ENTRIES:
            values = device.ops.like(tensor.detach())
        else:
            values = torch.ones_like(own, device="cpu") if own.is_meta else own.detach().to("cpu", copy=True)
        put(copy, tensor, names, values)
    return copy


def _started_optimizer(name: str, weights: list[Any], memory: Allocations) -> torch.optim.Optimizer:
    """An optimizer that already has the state that it holds from the second step on."""
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    memory.kind_of_new = OPTIMIZER
    optimizer = _OPTIMIZERS[name](weights)
    optimizer.step()
    optimizer.zero_grad()
    memory.kind_of_new = ACTIVATIONS
    return optimizer


def _pieces(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    return (local(each.detach()) for each in tensors if each is not None and not each.is_meta)
