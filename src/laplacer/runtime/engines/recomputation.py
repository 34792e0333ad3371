"""Recomputing a block in the backward pass, with PyTorch's non-reentrant checkpoint."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from laplacer.runtime.engines.lending import Slot, lent
from laplacer.runtime.engines.twin import Trace
from laplacer.sources.tracing.aten_calls import aten


def recomputed(
    run: Callable[[], Any], hidden: torch.Tensor | None, selective: bool, changed: Sequence[Slot]
) -> Any:
    """Call `run` under a checkpoint.

    Its second run changes only copies of the `changed` buffers, so statistics count each batch once.
    """

    @contextmanager
    def second_run(inner: AbstractContextManager[Any]) -> Iterator[None]:
        with lent(changed, lambda slot: slot.tensor.clone()), inner:
            yield

    def contexts() -> tuple[Any, Any]:
        first, second = create_selective_checkpoint_contexts(_policy) if selective else [nullcontext()] * 2
        return first, second_run(second)

    # The checkpoint restores the random state of its arguments' device.
    return checkpoint(lambda _: run(), hidden, use_reentrant=False, context_fn=contexts)


def _policy(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_kept = op in (aten.mm.default, aten.addmm.default) or "scaled_dot_product" in op.name()
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


class KeptSums:
    """The summed results of one block's row layers, under selective recomputation.

    That would keep each rank's own term of the sum. The sum is kept in its place, so the second run needs no
    collective.
    """

    def __init__(self) -> None:
        self.is_second_run = False
        self._kept = deque[tuple[torch.UntypedStorage, int, torch.Tensor]]()

    def __call__(
        self, product: Callable[[], torch.Tensor], add_up: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        if not self.is_second_run:
            total = add_up(term := product())
            storage = term.untyped_storage()
            self._kept.append((storage, storage.nbytes(), total.detach()))
            storage.resize_(0)
            return total
        storage, nbytes, total = self._kept.popleft()
        storage.resize_(nbytes)
        try:  # autograd must see the product, whose values nothing reads
            return total.requires_grad_(product().requires_grad)
        finally:
            storage.resize_(0)


def overwrites_kept_results(trace: Trace) -> bool:
    """Whether a block overwrites a result that selective recomputation would keep.

    `ReLU(inplace=True)` does so after a linear layer.
    """
    written = (value.producer for op in trace.program.ops if op in trace.block_of for value in op.rewrites)
    return any(op and op.kind in ("mm", "addmm", "attention") for op in written)
