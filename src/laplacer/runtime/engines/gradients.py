"""Summing the gradients of which several ranks hold a term, apart from those that `fully_shard` sums."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from laplacer.runtime.engines.lending import local
from laplacer.runtime.engines.mesh import Group, Mesh
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.state import State

_BUCKET_BYTES = 25 * 2**20


class _Sum:
    """Sums gradients over a group, in buckets. All ranks launch them in the reverse order of the weights."""

    def __init__(self, weights: Sequence[torch.Tensor], group: Group, device: torch.device) -> None:
        self.weights, self._group, self._device = weights, group, device
        self._waiting, self._ready = deque(reversed(weights)), set[int]()
        self._bucket: list[torch.Tensor] = []
        self._running = deque[tuple[Any, torch.Tensor, list[torch.Tensor]]]()
        # What earlier steps have left is already summed, so it must count only once.
        for weight in weights if dist.get_rank(group) else ():
            if weight.grad is not None:
                local(weight.grad).zero_()

    @torch.no_grad()
    def add(self, weight: torch.Tensor) -> None:
        """Take a weight whose gradient is final."""
        self._ready.add(id(weight))
        while self._waiting and id(self._waiting[0]) in self._ready:
            if (gradient := self._waiting.popleft().grad) is None:
                continue
            gradient = local(gradient)
            if self._bucket and (gradient.dtype != self._bucket[0].dtype or gradient.nbytes >= _BUCKET_BYTES):
                self._launch()
            self._bucket.append(gradient)
            if sum(each.nbytes for each in self._bucket) >= _BUCKET_BYTES:
                self._launch()

    @torch.no_grad()
    def finish(self) -> None:
        for weight in self.weights:
            self.add(weight)
        if self._bucket:
            self._launch()
        while self._running:
            self._wait()

    def _launch(self) -> None:
        while len(self._running) > 1:  # so that at most two buckets take memory
            self._wait()
        gradients, self._bucket = self._bucket, []
        flat = torch.cat([each.flatten() for each in gradients]) if gradients[1:] else gradients[0].flatten()
        flat = flat.to(self._device)
        self._running.append((dist.all_reduce(flat, group=self._group, async_op=True), flat, gradients))

    def _wait(self) -> None:
        work, flat, gradients = self._running.popleft()
        work.wait()
        for own, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            if own.untyped_storage() is not total.untyped_storage():
                own.copy_(total.view(own.shape))


class GradientSums:
    def __init__(self, state: State, settings: Settings, mesh: Mesh) -> None:
        self._state, self._settings, self._mesh = state, settings, mesh
        self._over_replicas: _Sum | None = None
        ties: dict[tuple[int, ...], list[str]] = {}
        for name, entry in state.entries.items():
            if entry.is_parameter and len(entry.holders) > 1:
                ties.setdefault(tuple(sorted(entry.holders)), []).append(name)
        groups = [(mesh.along(mesh.ranks[list(holders)], 0), names) for holders, names in ties.items()]
        self._ties = [(group, names) for group, names in groups if group is not None]

    def _trained(self, names: Collection[str]) -> list[torch.Tensor]:
        weights = (
            self._state[name]
            for name, entry in self._state.held.items()
            if entry.is_parameter and name in names
        )
        return [weight for weight in weights if weight.requires_grad]

    @contextmanager
    def step(self, partial: Collection[str]) -> Iterator[None]:
        """Wrap a step. On leaving, every gradient has been summed over the ranks that hold a term of it.

        `partial` names the unsplit weights of whose gradients each tensor rank makes only a term.
        """
        mesh = self._mesh
        whole = {name for name, entry in self._state.held.items() if not entry.is_sharded}
        wanted = [(mesh.data, whole), (mesh.tensor, partial), *self._ties]
        with torch.no_grad():
            sums = [
                _Sum(self._trained(names), group, mesh.device) for group, names in wanted if group is not None
            ]
        self._over_replicas = None if mesh.data is None or self._settings.is_sharded else sums[0]
        yield
        for weight in (weight for _, names in self._ties for weight in self._trained(names)):
            if weight.grad is None:  # this call did not use it on this stage
                weight.grad = torch.zeros_like(weight)
        for each in sums:
            each.finish()

    @contextmanager
    def overlapped(self) -> Iterator[None]:
        """Around the last backward pass: the replicas sum each gradient as soon as it is there."""
        with ExitStack() as stack:
            if (own := self._over_replicas) is not None:
                for weight in own.weights:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(own.add))
            yield


def zero_gradients_from(loss: torch.Tensor) -> None:
    """Make all gradients from this loss zero. A weight of zero would let a NaN through."""

    def zeros(gradients: Any, _: Any) -> Any:
        return tuple(each if each is None else torch.zeros_like(each) for each in gradients)

    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(zeros)
            pending += [source for source, _ in node.next_functions]
