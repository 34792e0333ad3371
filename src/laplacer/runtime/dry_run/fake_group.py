"""One rank of a job on PyTorch's fake process group. The other ranks are taken to do as it does."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from laplacer.errors import LaplacerError
from laplacer.runtime import buckets
from laplacer.runtime.dry_run.allocations import Allocations
from laplacer.runtime.dry_run.fake_ops import FakeOps
from laplacer.runtime.engines.torch_internals import FakeStore, finished_work, forget_meshes, group_in
from laplacer.sources.tracing.aten_calls import tensors_in
from laplacer.sources.tracing.torch_internals import FakeTensor, schema

_KINDS = {"allgather": "all_gather", "reducescatter": "reduce_scatter", "allreduce": "all_reduce"}
_KINDS |= {"send": "send", "broadcast": "broadcast", "alltoall": "all_to_all"}
_GROUP_ARGUMENTS = ("process_group", "group_name")


class Collectives:
    """Stands in for collectives, and counts their bytes by kind and group.

    A collective counts its whole tensor, not one rank's share.
    """

    def __init__(self, memory: Allocations, ops: FakeOps) -> None:
        self.nbytes = Counter[tuple[str, dist.ProcessGroup]]()
        self._memory, self._ops = memory, ops

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> Any:
        name, formal = func.overloadpacket.__name__.replace("_", ""), schema(func)
        kind = next((kind for word, kind in _KINDS.items() if word in name), None)
        is_real = FakeTensor not in map(type, given)
        if func.namespace == "c10d":  # these write to their first argument, and read the second if any
            targets, sources = tensors_in(args[0]), tensors_in(args[1]) or tensors_in(args[0])
            result = (args[0], finished_work()) if len(formal.returns) > 1 else finished_work()
            if is_real:
                _answer(name, targets, sources)
        elif kind is None:  # it only waits
            return args[0]
        else:
            result = self._ops(func, args, kwargs, given)
            targets, sources = tensors_in(result), given
        self._memory.copy(sources, targets)
        # Collectives of real tensors are the engine's own few numbers, such as the sizes of the batches.
        if kind == "send" or (kind and FakeTensor in map(type, (*sources, *targets))):
            group = next(
                arg for arg, own in zip(args, formal.arguments, strict=False) if own.name in _GROUP_ARGUMENTS
            )
            self.nbytes[kind, group_in(group)] += max(
                sum(t.nbytes for t in own) for own in (sources, targets)
            )
        return result


def _answer(name: str, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target in targets:
        if "allgather" in name:
            target.view(-1, sources[0].numel()).copy_(sources[0].flatten())
        elif "recv" in name:  # the stages of a pipeline vote on whether they know their shapes
            target.fill_(1)


@contextmanager
def fake_job(rank: int, count: int) -> Iterator[None]:
    if dist.is_initialized():
        raise LaplacerError("a dry run needs a process of its own, and this one is in a job. Run it before.")
    new_group, send = dist.new_group, dist.ProcessGroup.send

    @wraps(new_group)
    def new_fake_group(ranks: Any, timeout: Any = None, backend: Any = None, **options: Any) -> Any:
        return new_group(ranks, timeout, "fake", **options)

    def held_send(group: Any, tensors: Any, *args: Any) -> _Send:
        return _Send(send(group, tensors, *args), tensors)

    with ExitStack() as stack:
        forget_meshes()  # an equal mesh of another job has other groups
        stack.callback(forget_meshes)
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch.object(dist, "new_group", new_fake_group))
        stack.enter_context(patch.object(dist.ProcessGroup, "send", held_send))
        # As over NCCL, the calling thread starts the replicas' reductions. Each counts as one all-reduce.
        stand_ins = {
            "ThreadPoolExecutor": _SameThread,
            "all_reduce": _all_reduce,
            "rank_hosts": lambda *_: [],
        }
        stack.enter_context(patch.multiple(buckets, **stand_ins))  # type: ignore[call-overload]
        yield


class _Send(NamedTuple):
    """A send's handle. It keeps its tensors alive, as NCCL's and gloo's handles do."""

    work: Any
    tensors: list[torch.Tensor]

    def wait(self) -> bool:
        return self.work.wait()


class _SameThread:
    def __init__(self, *_: Any) -> None:
        pass

    def submit(self, function: Any, *args: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_result(function(*args))
        return future


def _all_reduce(tensor: torch.Tensor, group: Any, algorithm: Any) -> None:
    dist.all_reduce(tensor, group=group)
