"""Each kind of call is traced and checked against the strategy once, before any rank computes."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.call_kinds import CallKind
from laplacer.runtime.engines.recomputation import overwrites_kept_results
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.sharding import check_weights_stay_in_blocks
from laplacer.runtime.engines.shares import Shares, follow_shares
from laplacer.runtime.engines.stages import StageUse, check_zero_bubble, stage_uses
from laplacer.runtime.engines.state import State
from laplacer.runtime.engines.tensor_parallel import TensorParallel
from laplacer.runtime.engines.twin import Twin
from laplacer.runtime.matching import check_inputs
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.calls import Call, mode_fingerprint


class CheckedKind(NamedTuple):
    """A kind of call that the strategy can run, with what its stages and tensor ranks need for it."""

    calls: CallKind
    uses: list[StageUse]
    shares: Shares
    is_selective: bool


class Checks:
    def __init__(
        self,
        model: torch.nn.Module,
        twin: Twin,
        settings: Settings,
        state: State,
        tensor: TensorParallel,
        block_weights: Mapping[int, set[str]],
    ) -> None:
        self._model, self._twin, self._settings = model, twin, settings
        self._state, self._tensor, self._block_weights = state, tensor, block_weights
        self._known: list[tuple[Any, CheckedKind]] = []

    def kind_of(self, call: Call, training: bool) -> CheckedKind:
        check_inputs(call, self._settings.plan)
        leaves = [_kind_of_leaf(leaf) for leaf in call.leaves.values()]
        key = training, call.structure, leaves, mode_fingerprint(self._model, Autocast())
        if not (kind := next((kind for known, kind in self._known if known == key), None)):
            self._known.append((key, kind := self._checked(call, training)))
        return kind

    def _checked(self, call: Call, training: bool) -> CheckedKind:
        settings, tensor, entries = self._settings, self._tensor, self._state.entries
        calls = CallKind(self._twin, settings, call, training)
        trace, uses = calls.trace, stage_uses(calls.trace, settings)
        for stage, use in zip(settings.stages, uses, strict=True):
            if absent := [name for name in use.state if stage.rank not in entries[name].holders]:
                raise LaplacerError(
                    f"stage {stage.number} needs {absent[0]} for this call, but not for the one that the "
                    "plan records, so it does not have it. Trace with this call's arguments and place again."
                )
        weights = {name for name, entry in entries.items() if entry.is_parameter}
        is_spread = settings.is_sharded or settings.tensor > 1 or settings.pipeline > 1
        if is_spread:
            check_weights_stay_in_blocks(trace, self._block_weights, settings)
        if is_spread and (written := calls.changed & weights):
            raise LaplacerError(f"`forward` writes to {min(written)}, and would change only a copy of it.")
        if training and settings.pipeline > 1 and settings.schedule == "zero_bubble":
            check_zero_bubble(uses, weights)
        shares = Shares()
        if settings.tensor > 1:
            shares = follow_shares(trace, settings, tensor.split, tensor.embedding, tensor.head)
        is_selective = settings.is_selective and not overwrites_kept_results(trace)
        if training:
            self._warn(call, shares, is_selective)
        if calls.facts:
            calls.facts.warn_if_inexact(settings.plan)
        return CheckedKind(calls, uses, shares, is_selective)

    def _warn(self, call: Call, shares: Shares, is_selective: bool) -> None:
        wanting = [name for name, tensor in call.tensors.items() if tensor.requires_grad]
        for applies, text in (
            (wanting, f"a placed model gives its inputs no gradients, and {wanting} want them."),
            (
                self._settings.is_selective and not is_selective,
                "the blocks are recomputed in full, since they overwrite results that selective "
                "recomputation would keep. Use ops that are not in place.",
            ),
            (
                self._tensor.head and not shares.splits_loss,
                f"the results of {self._tensor.head} are gathered on each rank, which takes more memory than "
                "planned: the model does more with them than one plain cross-entropy.",
            ),
        ):
            if applies:
                warnings.warn(text, stacklevel=1)


def _kind_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dim(), leaf.dtype
    return type(leaf) if type(leaf) in (int, float) else repr(leaf)
