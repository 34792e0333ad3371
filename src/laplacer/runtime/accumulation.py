"""How much each part counts where a split is not exact: by its share of the loss's denominator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from laplacer.runtime.invoke import Tensors, view
from laplacer.sources.tracing.batching import linearity
from laplacer.sources.tracing.program import Layout, Ref, Value

_PASSED_THROUGH = ("add", "sub", "neg", "clone", "_to_copy", "mul", "div", "stack")


@dataclass
class Reduction:
    """A scalar output as a sum over some number of entries, times a number, over a denominator."""

    entries: int = 1
    divisor: float = 1.0
    divisors: list[Ref] = field(default_factory=list)  # known from the inputs alone

    def denominator(self, totals: Tensors) -> float:
        return self.divisor * math.prod(view(ref, totals).item() for ref in self.divisors)


def reduction_of(output: Ref, known: set[Value]) -> Reduction:
    """Walks back from the output along its first term, which is the main loss by custom."""
    found, ref = Reduction(), output
    while op := ref.value.producer:
        kind, sources = op.kind.removesuffix("_"), list(op.refs())
        if linearity.counts_labels(op):
            labels = [ref.value for ref in sources[1:]]
            count = Ref(Value(scalar := Layout((), (), ref.layout.dtype), op), scalar)
            return (
                Reduction(1, found.divisor, [*found.divisors, count])
                if known.issuperset(labels)
                else Reduction()
            )
        reduction = {"sum": linearity.SUM, "mean": linearity.MEAN}.get(kind, op.arguments().get("reduction"))
        if reduction:
            entries = sources[-1 if kind.startswith("nll") and len(sources) == 2 else 0].layout.numel
            entries //= max(ref.value.layout.numel, 1)
            found.entries *= entries
            found.divisor *= entries if reduction == linearity.MEAN else 1
            if kind not in ("sum", "mean"):
                break
        elif kind not in _PASSED_THROUGH:
            break
        elif kind in ("mul", "div") and isinstance(op.args[1], int | float):
            found.divisor *= op.args[1] if kind == "div" else 1 / (op.args[1] or 1)
        elif kind == "div" and isinstance(op.args[1], Ref) and op.args[1].layout.numel == 1:
            if op.args[1].value not in known:
                return Reduction()
            found.divisors.append(op.args[1])
        # A sum that starts from zero, or a mask, is not the term that is looked for.
        ref = next((source for source in sources if source.value not in known), sources[0])
    return found


def part_weights(
    whole: tuple[Reduction, float], parts: Sequence[tuple[Reduction, float]], sizes: Sequence[int]
) -> list[float]:
    """Each reduction comes with its denominator. If that says nothing of the part, its size counts."""
    denominators = [denominator for _, denominator in parts]
    if all(denominator == whole[1] for denominator in denominators):
        if all(part.entries < whole[0].entries for part, _ in parts):
            return [1.0] * len(parts)
    elif sum(denominators) and any(part.divisors or part.entries > 1 for part, _ in parts):
        # A count of pairs loses those between the parts. A clamped count gains one for each empty part.
        total = min(sum(denominators), whole[1] or math.inf)
        return [denominator / total for denominator in denominators]
    return [size / sum(sizes) for size in sizes]
