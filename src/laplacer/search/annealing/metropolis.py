"""The inner loop of annealing, for any moves and any evaluator."""

from collections.abc import Callable
from typing import Any

from laplacer.search.random_state import exponential

Part = Callable[..., Any]


def metropolis(*, propose: Part, evaluate: Part, keep: Part, undo: Part) -> Part:
    """Make `steps(problem, chain, settings, tries)`, which returns the moves scored and the change in cost.

    Each part is called with `(problem, chain, settings)`. `propose` draws a move, and says whether it changes
    anything. `evaluate` makes it and returns the rise in cost. It also gets the largest rise that will be
    accepted, and may stop once it knows that the move is worse. Then `keep` or `undo` ends the step.
    If the parts are compiled, compile the result with `routine`.
    """

    def steps(problem: Any, chain: Any, settings: Any, tries: int) -> tuple[int, float]:
        scored, change = 0, 0.0
        for _ in range(tries):
            if not propose(problem, chain, settings):
                continue
            scored, allowance = scored + 1, settings.temperature * exponential(chain.random)
            rise = evaluate(problem, chain, settings, allowance)
            if rise <= allowance:
                keep(problem, chain, settings)
                change += rise
            else:
                undo(problem, chain, settings)
        return scored, change

    return steps
