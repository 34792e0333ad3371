"""Drawing from a softmax inside a kernel."""

import math

from laplacer.jit import step
from laplacer.problem.arrays import Floats
from laplacer.search.random_state import RandomState, uniform


@step
def draw(chance: Floats, count: int, random: RandomState, greedy: bool) -> int:
    """Turn the first `count` logits into probabilities, in place, and pick one of them."""
    chosen, total = 0, 0.0
    for option in range(count):
        if chance[option] > chance[chosen]:
            chosen = option
    top, roll = chance[chosen], -1.0 if greedy else uniform(random)
    for option in range(count):
        chance[option] = math.exp(chance[option] - top)
        total += chance[option]
    for option in range(count):
        chance[option] /= total
        if 0 <= roll < chance[option]:
            chosen = option
        roll -= chance[option]
    return int(chosen)


@step
def squash(value: float, half: float) -> float:
    """0 at 0, a half at `half`, and 1 in the limit: a feature that no graph can blow up."""
    return value / (value + half)
