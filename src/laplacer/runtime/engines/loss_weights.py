"""How much each part of a batch counts, so that the weighed losses add up to the whole batch's.

No rank needs the whole batch. A part's denominator is compared with that of two copies of the part: the
difference is what the part adds to the whole's denominator.
"""

from collections.abc import Sequence

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.runtime.loss_terms import Term
from laplacer.sources.tracing.batching.analysis import Analysis, known_beforehand
from laplacer.sources.tracing.program import Ref, Value

_ADD_UP = ("sum", "nansum", "mean", "count_nonzero", "dot")


def cannot_weigh(reason: str) -> LaplacerError:
    return LaplacerError(
        f"under a strategy the model runs on each part of the batch as on a batch of its own, and no weights "
        f"for the parts give the whole batch's result: {reason}. Make the loss one mean or one sum, or give "
        "the model its denominators as inputs, or place without a strategy."
    )


def deciding_terms(terms: Sequence[Term], is_exact: bool) -> list[Term]:
    """The terms that decide the parts' weights: all if the split is exact, and else just one."""
    if is_exact or not terms:
        return list(terms)
    return [min(terms, key=lambda term: (not term.divisors, not term.has_samples))]


def part_weights(
    sizes: np.ndarray, denominators: np.ndarray, once: Sequence[Term], twice: Sequence[Term], is_exact: bool
) -> np.ndarray:
    """The weight of each part's loss.

    `denominators` is indexed by part, by term, and by one copy of the part or two. `once` and `twice` are the
    terms for one copy and for two.
    """
    found, by_size = [], sizes / sizes.sum()
    for index, (term, doubled) in enumerate(zip(once, twice, strict=True)):
        own, added = denominators[:, index, 0], np.diff(denominators[:, index])[:, 0]
        if added.any():
            constant = (own - added)[added != 0][0]  # such as an epsilon
            found.append(own / (added.sum() + constant if is_exact else own.sum()))
        elif term.has_samples:
            found.append(np.sign(sizes) if doubled.entries > term.entries else by_size)
    weights = found[0] if found else by_size
    if not all(np.allclose(weights, others, rtol=1e-5, atol=0) for others in found):
        raise cannot_weigh("the loss adds terms with different denominators")
    if not (all(term.has_samples for term in once) or np.isclose(weights.sum(), 1)):
        raise cannot_weigh("the loss adds a sum over the samples to a term without samples")
    return weights


def check_denominators_add_up(once: Sequence[float], twice: Sequence[float], thrice: Sequence[float]) -> None:
    if not len(once) == len(thrice) or not np.allclose(
        np.add(once, thrice), np.multiply(twice, 2), rtol=1e-5
    ):
        raise cannot_weigh("a denominator is no sum over the samples")


def check_totals(analysis: Analysis, outputs: Sequence[Ref], terms: Sequence[Term]) -> None:
    """Refuse a figure over all inputs, such as a mask's sum, anywhere but in a divisor.

    Each part computes such a figure from its own samples alone.
    """
    divisors, known = (
        {ref.value for term in terms for ref, _ in term.divisors},
        known_beforehand(analysis.program),
    )
    # An output that needs no weights, such as a count of labels, is itself such a figure.
    pending = [(ref.value, ref.value in known and ref.layout.numel == 1) for ref in outputs]
    seen = set[tuple[Value, bool]]()
    while pending:
        value, may_be_total = entry = pending.pop()
        if entry in seen or not (op := value.producer):
            continue
        seen.add(entry)
        may_be_total |= value in divisors
        if op in analysis.beforehand and not (may_be_total and op.kind in _ADD_UP):
            raise cannot_weigh(f"op {op.name!r} takes a figure from the whole batch")
        pending += [(read, may_be_total) for read in op.reads()]
