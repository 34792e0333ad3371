"""A few greedy passes of a trained policy, with no training and no search."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search, clock
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.pipeline import ending_with_schedules

if TYPE_CHECKING:
    from laplacer.rl.policy_file import SavedPolicy


@dataclass(frozen=True, kw_only=True)
class Pretrained(SearchPlacer):
    """`weights` is a file from `laplacer train`, or else the shipped one. `trained=False` is a control.

    A file that was trained with an outside encoder needs that `encoder` again.
    """

    name = "pretrained"

    weights: str | None = None
    trained: bool = True
    learned_order: bool = True
    encoder: Literal["none", "gat", "lpca", "lpca_gat", "graphsage", "pgnn"] | Callable[..., Any] | None = (
        None
    )

    def load(self) -> None:
        import_module("laplacer.rl.guidance")
        import_module("laplacer.rl.policy_file").shipped_policy()

    def run(self, search: Search) -> None:
        from laplacer.rl.guidance import decode_levels
        from laplacer.rl.policy import isolated_torch

        with isolated_torch(search.seed), ending_with_schedules(search):
            decode_levels(self._saved(), search, self.learned_order)
            fall_back_if_cut_short(search)

    def _saved(self) -> "SavedPolicy":
        from laplacer.rl.guidance import read_policy
        from laplacer.rl.policy_file import shipped_policy

        outside = None if isinstance(self.encoder, str) else self.encoder
        saved = read_policy(self.weights, outside) if self.weights else shipped_policy()
        design = saved.design
        if not self.trained:
            if isinstance(self.encoder, str):
                design = design.model_copy(update={"encoder": self.encoder})
            with clock.stopped():
                return saved._replace(policy=design.build(outside), design=design, cuts=None)
        if self.encoder not in (None, design.encoder) and not design.outside_encoder:
            raise LaplacerError(
                f"{self.weights or 'the shipped policy'} was trained with the encoder {design.encoder!r}. "
                "Leave `encoder` out, or set `weights` to a file that `laplacer train` wrote with yours."
            )
        return saved
