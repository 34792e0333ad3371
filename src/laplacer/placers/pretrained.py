"""One pass of a trained policy, with no training and no search."""

from dataclasses import dataclass
from importlib import import_module

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.pipeline import ending_with_schedules


@dataclass(frozen=True, kw_only=True)
class Pretrained(SearchPlacer):
    """`weights` is a file from `laplacer train`, or else the shipped one. `trained=False` is a control."""

    name = "pretrained"

    weights: str | None = None
    trained: bool = True
    learned_order: bool = True

    def load(self) -> None:
        import_module("laplacer.rl.trainer")
        import_module("laplacer.rl.policy_file")

    def run(self, search: Search) -> None:
        from laplacer.rl.policy import isolated_torch
        from laplacer.rl.policy_file import SHIPPED, load_policy
        from laplacer.rl.trainer import greedy_pass, pass_seconds

        with isolated_torch(search.seed), ending_with_schedules(search):
            policy, design, *_ = load_policy(self.weights or SHIPPED)
            if not search.may_begin("the policy", pass_seconds(search.evaluator)):
                fall_back_if_cut_short(search)
                return
            policy = policy if self.trained else design.build()
            greedy_pass(search, design.prepare(search.evaluator), policy, self.learned_order)
