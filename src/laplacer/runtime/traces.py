"""Which calls of a placed model can share one trace: those for which all that `forward` read is unchanged."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from laplacer.runtime.fingerprints import Fingerprint
from laplacer.runtime.scheduled_call import ScheduledCall
from laplacer.sources.tracing.calls import Call, mode_fingerprint

MAX_KEPT = 32


@dataclass(eq=False)
class _Kept:
    kind: Hashable
    modes: str
    fingerprint: Fingerprint
    traced: ScheduledCall
    is_in_its_mode: bool = True  # whether the snapshot shows the model in `modes`

    def renew(self, fingerprint: Fingerprint, is_in_its_mode: bool) -> None:
        self.fingerprint, self.is_in_its_mode = fingerprint, is_in_its_mode
        self.traced.forget_state()


class Traces:
    """Keeps what was worked out for the latest kinds of call."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a placed model traces for itself."""
        return Traces, ()

    def get(
        self, model: torch.nn.Module, call: Call, training: bool, make: Callable[[Call, bool], ScheduledCall]
    ) -> ScheduledCall:
        leaves = tuple(map(_kind, call.leaves.values()))
        kind = (
            training,
            call.structure,
            leaves,
            call.autocast,
            call.loss_scale is None,
            torch.get_default_dtype(),
        )
        alike = [kept for kept in self._kept if kept.kind == kind]
        for kept in alike:  # as a rule, nothing has been touched since the last step
            if (
                kept.is_in_its_mode
                and kept.fingerprint.snapshot.holds()
                and _takes_same_path(kept.traced, call)
            ):
                return self._use(kept)
        modes = mode_fingerprint(model, call.autocast)
        for kept in alike:
            if (
                kept.modes == modes
                and _takes_same_path(kept.traced, call)
                and (now := _if_equal(kept, model))
            ):
                kept.renew(now, is_in_its_mode=True)
                return self._use(kept)
        current = [kept for kept in self._kept if _if_equal(kept, model)]
        traced = make(call, training)
        # What a hook noted during this trace must not outdate the others, which would outdate it in turn.
        for kept in current:
            if (now := kept.fingerprint.taken_again(model)).tokens != kept.fingerprint.tokens:
                kept.renew(now, kept.modes == modes)
        self._kept.insert(0, _Kept(kind, modes, Fingerprint(model, traced.split.whole.reads), traced))
        if len(self._kept) > MAX_KEPT:
            self._kept.pop()
            warnings.warn(
                f"{type(model).__name__} has been traced over {MAX_KEPT} times, which is slow. Each new "
                "shape, argument that is no tensor, or change to what `forward` reads needs a trace. "
                "Pad to a few shapes, and hold numbers that change in buffers or input tensors.",
                stacklevel=1,
            )
        return traced

    def _use(self, kept: _Kept) -> ScheduledCall:
        if kept is not self._kept[0]:
            self._kept.remove(kept)
            self._kept.insert(0, kept)
        return kept.traced


def _if_equal(kept: _Kept, model: torch.nn.Module) -> Fingerprint | None:
    """The model's present fingerprint, if it equals the kept one."""
    now = kept.fingerprint.taken_again(model)
    return now if now.tokens == kept.fingerprint.tokens else None


def _takes_same_path(traced: ScheduledCall, call: Call) -> bool:
    """Whether the call's masks take the traced path. Only padded or packed batches need a mask."""
    return all(test(call.tensors) for test in traced.mask_tests)


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, torch.Tensor) else repr(leaf)
