"""The best split of a line of groups into contiguous stages, one stage to a device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

import numpy as np

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, index
from laplacer.problem.arrays import Floats, Ints, positions
from laplacer.search.contiguous.device_orders import device_orders
from laplacer.search.contiguous.sequences import sequences
from laplacer.search.contiguous.splitting import Line, Split, best_split, new_line, splitting_seconds
from laplacer.search.contiguous.stages import Stages, measure_stages, measuring_seconds
from laplacer.search.pipeline import is_pipelined, score_partition
from laplacer.search.starts import on_one_device
from laplacer.search.tracker import Search

_SLACKS = (1 + 1e-9, 1.04, 1.15, 1.5, np.inf)  # a slower slowest stage may buy thinner cuts
_RETRIES = 4
_FEWEST_CUTS = 64  # to which a short budget may bring them down
_FEW_OPS, _FEW_DEVICES = 5_000, 64
_FREE_ORDERS = 5  # later ones only reorder the groups inside the best split's stages


def score_contiguous(
    search: Search, cuts: int | None = None, orders: int = 2, shortlist: int | None = None
) -> None:
    """Split `orders` lines of the groups at up to `cuts` candidate cuts, and score each one's best splits.

    The goal is the total time; with micro-batches, total + (M - 1) * slowest stage; and the largest
    load for a cost model without an order. Something is always scored, even if no split fits.
    """
    model, seen = search.model, set[bytes]()
    cuts = cuts or int(np.clip(16 * model.cluster.num_devices, 96, 384))
    while cuts > _FEWEST_CUTS and not search.has_time_for(2 * _split_seconds(model, cuts)):
        cuts //= 2
    # A pipeline's estimate is only a guide, so a few splits are scored where that is cheap.
    shortlist = shortlist or (3 if is_pipelined(model) and model.graph.num_ops <= _FEW_OPS else 1)
    for number, sequence in enumerate(islice(sequences(model, search.rng), orders)):
        if search.exhausted or search.solved:
            break
        if not search.has_time_for(_split_seconds(model, cuts)):
            if not number:
                search.leave_out("a contiguous split")
            break
        if number >= _FREE_ORDERS:
            sequence = _keeping_stages(sequence, search.incumbent.assignment)
        if sequence.tobytes() not in seen:
            seen.add(sequence.tobytes())
            _score_sequence(search, sequence, measure_stages(model, sequence, cuts), shortlist)
    if search.best is None:
        score_partition(search, on_one_device(search))


def score_brief_split(search: Search, share: float, shortlist: int | None = None) -> None:
    """`score_contiguous` as one step of several. On many devices it would leave the others no time."""
    model, seconds = search.model, search.max_seconds
    if model.cluster.num_devices > _FEW_DEVICES:
        allowed = max(share * (seconds - search.seconds), 3 * _split_seconds(model, _FEWEST_CUTS))
        search.max_seconds = min(seconds, search.seconds + allowed)
    try:
        score_contiguous(search, shortlist=shortlist)
    finally:
        search.max_seconds = seconds


def _split_seconds(model: CostModel, cuts: int) -> float:
    """Roughly how long the first split of a line takes."""
    cuts = min(cuts, model.graph.num_groups)
    return measuring_seconds(model, cuts) + splitting_seconds(model.cluster.num_devices, cuts)


def _keeping_stages(sequence: Ints, assignment: Index) -> Ints:
    """The best split so far is a split of this line too, so the next can only be better."""
    devices = assignment[sequence]
    middle = np.bincount(devices, np.arange(len(devices))) / np.maximum(np.bincount(devices), 1)
    return sequence[np.lexsort((devices, middle[devices]))]


def _score_sequence(search: Search, sequence: Ints, stages: Stages, shortlist: int) -> None:
    """The stages' memory is an estimate: while nothing fits, correct the capacities by what was missed."""
    model, seen = search.model, set[bytes]()
    lines = [cache(partial(new_line, model, devices)) for devices in device_orders(model, sequence)]
    scale = np.ones(model.cluster.num_devices)
    seconds = splitting_seconds(len(scale), len(stages.cuts))
    for _ in range(_RETRIES):
        splits = _ranked_splits(search, stages, lines, scale)
        for blocks in splits[:shortlist]:
            assignment = obey_rules(model, np.repeat(blocks, np.diff(stages.cuts))[positions(sequence)])
            if assignment.tobytes() not in seen and not search.exhausted:
                seen.add(assignment.tobytes())
                score_partition(search, assignment)
        if search.fits or search.exhausted or not search.has_time_for(seconds):
            return
        if not splits:
            scale *= 1.12
            continue
        peaks = model._peaks_of(search.incumbent.assignment, search.incumbent.order)
        over = peaks > model.cluster.memory
        scale[over] *= 0.99 * model.cluster.memory[over] / peaks[over]


def obey_rules(model: CostModel, assignment: np.ndarray) -> Index:
    """Move each group that may not be where it is to the next device where it may."""
    allowed, obeying = model.tables.allowed, index(assignment)
    for rule in np.unique(model.tables.rule_of[~model.tables.obeyed(obeying)]).tolist():
        groups, choices = model.tables.rule_of == rule, np.flatnonzero(allowed[rule])
        obeying[groups] = choices[np.searchsorted(choices, obeying[groups]) % len(choices)]
    return obeying


def _ranked_splits(
    search: Search, stages: Stages, lines: Sequence[Callable[[], Line]], scale: Floats
) -> list[Ints]:
    """Each block's device, best estimate first. Pins may rule out every good split, so also try without."""
    variants = [stages, stages._replace(barred=0 * stages.barred)] if stages.barred.any() else [stages]
    ranked, seconds = [], splitting_seconds(search.model.cluster.num_devices, len(stages.cuts))
    for variant in variants:
        found: dict[bytes, tuple[float, Ints]] = {}
        for make_line in lines:
            if (not found or search.progress < 1) and (make_line is lines[0] or search.has_time_for(seconds)):
                line = make_line()
                scaled = line._replace(capacity=line.capacity * scale[line.device])
                for estimate, split in _splits(search.model, variant, scaled):
                    found.setdefault(split.device_of_block.tobytes(), (estimate, split.device_of_block))
                    if search.progress >= 1 or not search.has_time_for(seconds):
                        break
        ranked += list(enumerate(blocks for _, blocks in sorted(found.values(), key=lambda pair: pair[0])))
    return [blocks for _, blocks in sorted(ranked, key=lambda pair: pair[0])]


def _splits(model: CostModel, stages: Stages, line: Line) -> Iterator[tuple[float, Split]]:
    if not is_pipelined(model):
        if split := best_split(stages, line, np.inf if model._uses_order else None):
            yield split.total if model._uses_order else split.slowest, split
        return
    count, devices = model.graph.microbatches, len(line.device)
    # In flight: all (GPipe), one for each stage from here on (1F1B), and fewer, which leaves devices idle.
    plenty = [np.full(devices, count), np.minimum(np.arange(devices, 0, -1), count)]
    for in_flight in [*plenty, np.minimum(plenty[1], 2), np.ones(devices)][: 4 if stages.held.any() else 1]:
        line = line._replace(in_flight=in_flight.astype(float))
        if (balanced := best_split(stages, line, None)) is None:
            continue
        rounds = count / in_flight[0] if stages.held.any() else 1
        for slack in _SLACKS:
            ceiling = balanced.slowest * slack if slack < np.inf else np.inf
            if split := best_split(stages, line, ceiling):
                yield max(split.total + (count - 1) * split.slowest, rounds * split.total), split
