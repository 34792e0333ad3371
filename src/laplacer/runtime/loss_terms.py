"""The terms of a loss, and how much each part of a batch counts where the split is not exact.

A part counts by its share of the loss's denominator.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.batching import linearity
from laplacer.sources.tracing.batching.analysis import known_beforehand
from laplacer.sources.tracing.batching.labels import can_count_labels, counts_labels, label_count
from laplacer.sources.tracing.program import Op, Program, Ref
from laplacer.sources.tracing.replay import Tensors, view

_ADDS = ("add", "sub", "rsub")
_KEEPS_SCALE = ("neg", "abs", "clone", "_to_copy", "nan_to_num", "clamp", "clamp_min", "where", "mul", "div")


@dataclass(frozen=True)
class Term:
    """One term of a scalar output: a sum over some number of entries, over a denominator."""

    entries: int = 1
    divisor: float = 1.0
    divisors: tuple[tuple[Ref, int], ...] = ()  # known from the inputs alone, each with its exponent
    has_samples: bool = True  # a penalty on the weights has none
    is_reduced: bool = False  # whether the walk has passed a sum or a mean

    def denominator(self, totals: Tensors) -> float:
        numbers = [(view(ref, totals).item(), power) for ref, power in self.divisors]
        return self.divisor * math.prod(number**power if number else 0 for number, power in numbers)


class Terms:
    """Finds the terms of a program's outputs."""

    def __init__(self, program: Program) -> None:
        self._known, self._with_samples = known_beforehand(program), program.made_from_inputs()

    def of(self, output: Ref) -> list[Term]:
        """Walks back through the additions at the end, and then through each term's sums and factors."""
        terms, pending, seen = [], [(output, Term())], set()
        while pending:
            ref, term = pending.pop()
            op = ref.value.producer
            # Two terms may reduce one tensor, each with its own denominator.
            if (ref.value, term) in seen or (op and op.kind in ("zeros", "new_zeros", "zeros_like")):
                continue
            seen.add((ref.value, term))
            if op is None or ref.value not in self._with_samples:
                terms.append(replace(term, has_samples=False))
            elif _joins_terms(op, term):
                # A mean over stacked terms has counted them as its entries.
                entries = max(term.entries // ref.value.layout.numel, 1)
                pending += [(each, replace(term, entries=entries)) for each in reversed(list(op.refs()))]
            else:
                term, source = self._through(op, term)
                if source:
                    pending.append((source, term))
                else:
                    terms.append(term)
        return terms

    def _through(self, op: Op, term: Term) -> tuple[Term, Ref | None]:
        """Walk back through one op. Returns the updated term, and the operand to go on with, if any."""
        kind, named, sources = op.kind.removesuffix("_"), op.arguments(), list(op.refs())
        if counts_labels(op):
            if not can_count_labels(op, self._known):
                return Term(), None
            count = label_count(op)
            return replace(term, divisors=(*term.divisors, (Ref(count, count.layout), 1))), None
        norm = sources[0].value.producer if kind == "pow" else op
        if norm and norm.kind == "linalg_vector_norm" and norm.arguments()["ord"] == named.get("exponent", 1):
            kind, sources = "nansum", list(norm.refs())  # a sum of powers
        is_sum = kind in ("sum", "nansum", "dot")
        reduction = linearity.SUM if is_sum else linearity.MEAN if kind == "mean" else named.get("reduction")
        if reduction:
            summed = named["target"] if kind.startswith("nll") else sources[0]
            entries = max(summed.layout.numel // max(op.outputs()[0].layout.numel, 1), 1)
            divisor = term.divisor * entries if reduction == linearity.MEAN else term.divisor
            term = replace(term, entries=term.entries * entries, divisor=divisor, is_reduced=True)
            return term, sources[0] if kind in ("sum", "mean") else None
        return self._through_factor(op, term) if kind in _KEEPS_SCALE else (term, None)

    def _through_factor(self, op: Op, term: Term) -> tuple[Term, Ref | None]:
        sources = [ref for ref in op.refs() if ref.value in self._with_samples]
        main = next((ref for ref in sources if ref.value not in self._known), sources[0])
        is_division = op.kind.startswith("div")
        if is_division and main is not op.args[0]:
            return Term(), None
        for factor in op.args[:2] if op.kind.startswith(("mul", "div")) else ():
            if isinstance(factor, int | float) and factor:
                term = replace(term, divisor=term.divisor * factor if is_division else term.divisor / factor)
            elif factor is not main and factor in sources and factor.layout.numel == 1:
                if factor.value not in self._known:
                    return Term(), None
                term = replace(term, divisors=(*term.divisors, (factor, 1 if is_division else -1)))
        return term, main


def _joins_terms(op: Op, term: Term) -> bool:
    is_join = op.kind in ("stack", "cat") or (op.kind.removesuffix("_") in _ADDS and not term.is_reduced)
    return is_join and all(ref.layout.numel == 1 for ref in op.refs())


Evaluated = list[tuple[Term, float]]  # each with its denominator


def part_weights(whole: Evaluated, parts: Sequence[Evaluated], sizes: Sequence[int]) -> list[float]:
    """The weight of each part's loss.

    The first term that counts labels or a mask decides, or else the first that has samples.
    """
    if any(len(part) != len(whole) for part in parts):  # a term for each row
        whole, *parts = map(_merged, (whole, *parts))
    found = [
        (term, _weights((term, denominator), [part[index] for part in parts], sizes))
        for index, (term, denominator) in enumerate(whole)
    ]
    if len({weights is None for _, weights in found}) > 1:
        raise LaplacerError(
            "the loss adds a sum over the samples to a mean or a penalty, and the split is not exact, so "
            "no weighing of the parts is right. Divide the sum by the batch size, or place with "
            "microbatches=1 and replicas=1."
        )
    _, weights = min(
        found, key=lambda pair: (not pair[0].divisors, not pair[0].has_samples), default=(0, None)
    )
    return weights or [1.0] * len(parts)


def _merged(terms: Evaluated) -> Evaluated:
    sampled = [pair for pair in terms if pair[0].has_samples] or [(Term(), 1.0)]
    entries = sum(term.entries for term, _ in sampled)
    return [(replace(sampled[0][0], entries=entries), sampled[0][1])]


def _weights(whole: tuple[Term, float], parts: Evaluated, sizes: Sequence[int]) -> list[float] | None:
    """The parts' weights by one term, or `None` if it is a plain sum.

    If the denominator is the same in all parts, they count by their sizes.
    """
    denominators = [denominator for _, denominator in parts]
    if all(denominator == whole[1] for denominator in denominators):
        if all(part.entries < whole[0].entries for part, _ in parts):
            return None
    elif sum(denominators):
        # A count of pairs loses those between the parts. A clamped count gains one for each empty part.
        total = min(sum(denominators), whole[1] or math.inf)
        return [denominator / total for denominator in denominators]
    return [size / sum(sizes) for size in sizes]
