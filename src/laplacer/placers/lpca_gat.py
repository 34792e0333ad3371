"""LPCA-GAT (Han, Zeng et al., The Computer Journal 68(2), doi:10.1093/comjnl/bxae102)."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Literal

from pydantic import Field

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Count
from laplacer.search import Search
from laplacer.search.anneal import anneal, score_classical
from laplacer.search.pipeline import score_other_schedules
from laplacer.search.starts import on_one_device

_MOVES_PER_EPISODE = 300  # about how many of the local search's evaluations take as long as one sampled plan


@dataclass(frozen=True, kw_only=True)
class LpcaGat(SearchPlacer):
    """A policy on the LPCA-GAT encoder, trained against the cost model, then a local search.

    `pretrained` is a policy file, False for fresh weights, or True for the shipped ones, which are
    used only with the encoder settings that they were trained for. `encoder` is a name, an
    `nn.Module`, or a function of `in_channels` and `out_channels` that makes one.
    """

    name = "lpca_gat"

    refine: bool = True
    learn: bool = True
    pretrained: bool | str = True
    episodes: Count | None = None
    policy_share: Annotated[float, Field(gt=0, le=1)] = 0.2  # of the budget, when refining
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.004
    encoder: Literal["none", "gat", "lpca", "lpca_gat", "graphsage", "pgnn"] | Callable[..., Any] = "lpca_gat"
    components: Annotated[int, Field(ge=0, le=256)] = 8
    reading: Literal["smooth", "literal"] = "smooth"
    position_features: bool = True
    decoder: Literal["insertion", "append", "independent"] = "insertion"

    def load(self) -> None:
        import_module("laplacer.rl.trainer")
        import_module("laplacer.rl.policy_file")

    def run(self, search: Search) -> None:
        search.details.update(policy_step_time=None, episodes=0)
        if self.refine:
            score_classical(search)
        else:
            search.score(on_one_device(search))
        if not (search.exhausted or search.solved):
            self._run_policy(search)
        if self.refine:
            anneal(search)

    def _run_policy(self, search: Search) -> None:
        from laplacer.rl.instance import prepare
        from laplacer.rl.policy import Policy, isolated_torch
        from laplacer.rl.trainer import greedy_pass, sample_and_learn

        episodes, guided = self._episodes(search), self.decoder != "independent"
        with isolated_torch(search.seed), search.share(self.policy_share if self.refine else 1):
            design, policy = self._starting_point()
            insertion, rate = self.decoder != "append", self.learning_rate * self.learn
            instance = prepare(
                search.model, design.components, design.reading, insertion, design.position_features
            )
            if policy is None and not isinstance(self.encoder, str):
                policy = Policy(copy.deepcopy(self.encoder), instance)
            best = greedy_pass(search, instance, policy) if guided else None
            best, played = sample_and_learn(search, instance, policy, rate, episodes - guided, guided, best)
        search.details["episodes"] = played + guided
        if best is not None:
            search.details["policy_step_time"] = None if best.overflow else best.step_time
            score_other_schedules(search, best.assignment, best.order)

    def _episodes(self, search: Search) -> float:
        if self.episodes or not self.refine or math.isinf(search.max_evaluations):
            return self.episodes or math.inf
        return math.ceil(search.max_evaluations * self.policy_share / _MOVES_PER_EPISODE)

    def _starting_point(self) -> tuple[Any, Any]:
        """The design, and the policy unless the encoder is the user's own."""
        from laplacer.rl.policy_file import Design, load_policy

        settings = {name: getattr(self, name) for name in Design.model_fields}
        if isinstance(self.pretrained, str):
            saved = load_policy(self.pretrained)
            if settings not in (Design().model_dump(), saved.design.model_dump()):
                raise LaplacerError(
                    f"{self.pretrained} was trained with {saved.design}. Leave those settings out."
                )
            return saved.design, saved.policy
        if not isinstance(self.encoder, str):
            return Design.model_validate(settings | {"encoder": "none"}), None
        design = Design(**settings)
        if self.pretrained and (saved := load_policy()).design == design:
            return design, saved.policy
        return design, design.build()
