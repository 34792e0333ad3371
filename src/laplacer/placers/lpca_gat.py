"""LPCA-GAT (Han, Zeng et al., The Computer Journal 68(2), doi:10.1093/comjnl/bxae102)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Count
from laplacer.search import Candidate, Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.classical import score_classical
from laplacer.search.multilevel.descent import descend
from laplacer.search.pipeline import ending_with_schedules, score_other_schedules
from laplacer.search.room import ending_with_room
from laplacer.search.starts import on_one_device

if TYPE_CHECKING:
    from laplacer.rl.instance import Instance
    from laplacer.rl.policy import Policy
    from laplacer.rl.policy_file import SavedPolicy

_ORDER_SHARE = 0.08  # of the policy's budget
_MOVES_PER_EPISODE = 300  # about how many of the local search's evaluations take as long as one sampled plan


@dataclass(frozen=True, kw_only=True)
class LpcaGat(SearchPlacer):
    """A multilevel search in which LPCA-GAT says which edges to cut, and decodes the first plan.

    `pretrained` is a policy file, False for fresh weights, or True for the shipped ones, which are
    used only with the encoder settings that they were trained for. `encoder` is a name, an
    `nn.Module`, or a function of `in_channels` and `out_channels` that makes one; a file that was
    trained with such an encoder needs it again. If any other setting differs from its default, or there
    are no trained weights, the decoder is first fine-tuned on the whole problem.
    """

    name = "lpca_gat"

    refine: bool = True
    learn: bool = True
    pretrained: bool | str = True
    episodes: Count | None = None
    policy_share: Annotated[float, Field(gt=0, le=1)] = 0.05  # of the budget, when refining
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.004
    encoder: Literal["none", "gat", "lpca", "lpca_gat", "graphsage", "pgnn"] | Callable[..., Any] = "lpca_gat"
    components: Annotated[int, Field(ge=0, le=256)] = 8
    reading: Literal["smooth", "literal"] = "smooth"
    position_features: bool = True
    decoder: Literal["insertion", "append", "independent"] = "insertion"
    learned_order: bool = True

    def load(self) -> None:
        import_module("laplacer.rl.guidance")
        import_module("laplacer.rl.policy_file").shipped_policy()

    def run(self, search: Search) -> None:
        search.details.update(policy_step_time=None, episodes=0)
        saved = self._saved()
        if not self.refine:
            with ending_with_schedules(search):
                search.score(on_one_device(search.evaluator))
                self._run_decoder(search, saved)
                fall_back_if_cut_short(search)
            return
        from laplacer.rl.guidance import guided_search, predict_cuts

        with ending_with_room(search):
            if saved and saved.cuts and not self._has_decoder_settings():
                guided_search(saved, saved.cuts, search)
            else:
                score_classical(search)
                self._run_decoder(search, saved)
                descend(search, saved and saved.cuts and partial(predict_cuts, saved.cuts))

    def _has_decoder_settings(self) -> bool:
        """Whether any setting differs from its default, apart from those that describe the networks."""
        of_networks = ("pretrained", "encoder", "components", "reading", "position_features")
        settings = (entry for entry in fields(LpcaGat) if entry.name not in of_networks)
        return any(getattr(self, entry.name) != entry.default for entry in settings)

    def _run_decoder(self, search: Search, saved: "SavedPolicy | None") -> None:
        from laplacer.rl.policy import Policy, isolated_torch
        from laplacer.rl.policy_file import Design

        if not self._may_decode(search, saved.policy if saved else None):
            return
        with isolated_torch(search.seed), search.share(self.policy_share if self.refine else 1):
            design = saved.design if saved else Design.of(self)
            instance = design.prepare(search.evaluator, insertion=self.decoder != "append")
            if saved:
                policy = saved.policy
            elif isinstance(self.encoder, str):
                policy = design.build()
            else:
                policy = Policy(self.encoder, instance)
            best, search.details["episodes"] = self._play(search, instance, policy)
        if best is not None:
            search.details["policy_step_time"] = None if best.overflow else best.step_time
            score_other_schedules(search, best.assignment, best.order)

    def _may_decode(self, search: Search, policy: "Policy | None") -> bool:
        """A decoder that only gives the annealer one more start must leave it time."""
        from laplacer.rl.trainer import pass_seconds

        if search.solved:
            return False
        seconds = pass_seconds(search.evaluator, policy) * (1 + self.refine)
        if search.exhausted or not search.has_time_for(seconds):
            search.leave_out("the policy")
            return False
        return True

    def _play(self, search: Search, instance: "Instance", policy: "Policy") -> tuple[Candidate | None, int]:
        """One greedy pass, then devices, then orders. Returns the best plan and the episodes played."""
        from laplacer.rl.trainer import greedy_pass, sample_and_learn, sample_orders

        episodes, guided = self._episodes(search), self.decoder != "independent"
        order_share = _ORDER_SHARE * (self.learned_order and search.evaluator.uses_order)
        best = greedy_pass(search, instance, policy, self.learned_order) if guided else None
        with search.share(1 - order_share):
            rate, limit = self.learning_rate * self.learn, np.ceil((1 - order_share) * episodes) - guided
            best, played = sample_and_learn(search, instance, policy, rate, limit, guided, best)
        played += guided
        if best is None or not order_share:
            return best, played
        best, orders = sample_orders(search, instance, policy, self.learn, episodes - played, best)
        return best, played + orders

    def _episodes(self, search: Search) -> float:
        if self.episodes or not self.refine:
            return self.episodes or math.inf
        return float(np.ceil(search.max_evaluations / _MOVES_PER_EPISODE))

    def _saved(self) -> "SavedPolicy | None":
        """The trained networks, unless it is to start from fresh weights."""
        from laplacer.rl.guidance import read_policy
        from laplacer.rl.policy_file import Design, shipped_policy

        if not isinstance(self.pretrained, str):
            is_usable = self.pretrained and shipped_policy().design == Design.of(self)
            return shipped_policy() if is_usable else None
        saved = read_policy(self.pretrained, None if isinstance(self.encoder, str) else self.encoder)
        for name, default in Design().model_dump(exclude_none=True).items():
            given, trained = getattr(self, name), getattr(saved.design, name)
            if not callable(given) and given not in (default, trained):
                raise LaplacerError(
                    f"{self.pretrained} was trained with {name} = {trained!r}, not {given!r}. "
                    "Leave that setting out."
                )
        return saved
