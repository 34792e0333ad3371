"""The best split of a line of groups into contiguous stages, one stage to a device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

import numpy as np

from laplacer.cost.evaluator import Evaluator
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
THOROUGH_CUTS, THOROUGH_ORDERS = 1024, 32
_MOST_CELLS = 2e7  # devices * cuts**2; past it, one dynamic program is no longer a matter of milliseconds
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
    evaluator, seen = search.evaluator, set[bytes]()
    cuts = cuts or int(np.clip(16 * evaluator.cluster.num_devices, 96, 384))
    while cuts > _FEWEST_CUTS and not search.has_time_for(2 * _split_seconds(evaluator, cuts)):
        cuts //= 2
    if cuts < evaluator.cluster.num_devices and cuts < _devices_needed(evaluator):
        search.leave_out("a contiguous split")
        orders = 0
    # A pipeline's estimate is only a guide, so a few splits are scored where that is cheap.
    shortlist = shortlist or (3 if is_pipelined(evaluator) and evaluator.graph.num_ops <= _FEW_OPS else 1)
    for number, sequence in enumerate(islice(sequences(evaluator, search.rng), orders)):
        if search.exhausted or search.solved:
            break
        if not search.has_time_for(_split_seconds(evaluator, cuts)):
            if not number:
                search.leave_out("a contiguous split")
            break
        if number >= _FREE_ORDERS:
            sequence = _keeping_stages(sequence, search.incumbent.assignment)
        if sequence.tobytes() not in seen:
            seen.add(sequence.tobytes())
            _score_sequence(search, sequence, measure_stages(evaluator, sequence, cuts), shortlist)
    if search.best is None:
        score_partition(search, on_one_device(search.evaluator))


def score_thorough_split(search: Search, cuts: int = THOROUGH_CUTS, orders: int = THOROUGH_ORDERS) -> None:
    """A coarse answer comes first, in case the budget is short."""
    score_contiguous(search, min(cuts, 96))
    cuts = min(cuts, int((_MOST_CELLS / search.evaluator.cluster.num_devices) ** 0.5))
    score_contiguous(search, cuts, orders, shortlist=3)


def score_brief_split(search: Search, share: float, shortlist: int | None = None) -> None:
    """`score_contiguous` as one step of several. On many devices it would leave the others no time."""
    evaluator, seconds = search.evaluator, search.max_seconds
    if evaluator.cluster.num_devices > _FEW_DEVICES:
        allowed = max(share * (seconds - search.seconds), 3 * _split_seconds(evaluator, _FEWEST_CUTS))
        search.max_seconds = min(seconds, search.seconds + allowed)
    try:
        score_contiguous(search, shortlist=shortlist)
    finally:
        search.max_seconds = seconds


def _devices_needed(evaluator: Evaluator) -> float:
    """About how many devices the graph fills. A pipeline can shed activations, so only its state counts."""
    together = np.zeros(evaluator.graph.num_groups, np.uint32)
    needed = evaluator.tables.state.sum() if is_pipelined(evaluator) else evaluator.peaks_of(together).max()
    return float(needed / evaluator.cluster.memory.max())


def _split_seconds(evaluator: Evaluator, cuts: int) -> float:
    """Roughly how long the first split of a line takes."""
    cuts = min(cuts, evaluator.graph.num_groups)
    return measuring_seconds(evaluator, cuts) + splitting_seconds(evaluator.cluster.num_devices, cuts)


def _keeping_stages(sequence: Ints, assignment: Index) -> Ints:
    """The best split so far is a split of this line too, so the next can only be better."""
    devices = assignment[sequence]
    middle = np.bincount(devices, np.arange(len(devices))) / np.maximum(np.bincount(devices), 1)
    return sequence[np.lexsort((devices, middle[devices]))]


def _score_sequence(search: Search, sequence: Ints, stages: Stages, shortlist: int) -> None:
    """The stages' memory is an estimate: while nothing fits, correct the capacities by what was missed."""
    evaluator, seen = search.evaluator, set[bytes]()
    lines = [cache(partial(new_line, evaluator, devices)) for devices in device_orders(evaluator, sequence)]
    scale = np.ones(evaluator.cluster.num_devices)
    seconds = splitting_seconds(len(scale), len(stages.cuts))
    for _ in range(_RETRIES):
        splits = _ranked_splits(search, stages, lines, scale)
        for blocks in splits[:shortlist]:
            assignment = obey_rules(evaluator, np.repeat(blocks, np.diff(stages.cuts))[positions(sequence)])
            if assignment.tobytes() not in seen and not search.exhausted:
                seen.add(assignment.tobytes())
                score_partition(search, assignment)
        if search.fits or search.exhausted or not search.has_time_for(seconds):
            return
        if not splits:
            scale *= 1.12
            continue
        peaks = evaluator.peaks_of(search.incumbent.assignment, search.incumbent.order)
        over = peaks > evaluator.cluster.memory
        scale[over] *= 0.99 * evaluator.cluster.memory[over] / peaks[over]


def obey_rules(evaluator: Evaluator, assignment: np.ndarray) -> Index:
    """Move each group that may not be where it is to the next device where it may."""
    allowed, obeying = evaluator.tables.allowed, index(assignment)
    for rule in np.unique(evaluator.tables.rule_of[~evaluator.tables.obeyed(obeying)]).tolist():
        groups, choices = evaluator.tables.rule_of == rule, np.flatnonzero(allowed[rule])
        obeying[groups] = choices[np.searchsorted(choices, obeying[groups]) % len(choices)]
    return obeying


def _ranked_splits(
    search: Search, stages: Stages, lines: Sequence[Callable[[], Line]], scale: Floats
) -> list[Ints]:
    """Each block's device, best estimate first. Pins may rule out every good split, so also try without."""
    variants = [stages, stages._replace(barred=0 * stages.barred)] if stages.barred.any() else [stages]
    ranked, seconds = [], splitting_seconds(search.evaluator.cluster.num_devices, len(stages.cuts))
    for variant in variants:
        found: dict[bytes, tuple[float, Ints]] = {}
        for make_line in lines:
            if (not found or search.progress < 1) and (make_line is lines[0] or search.has_time_for(seconds)):
                line = make_line()
                scaled = line._replace(capacity=line.capacity * scale[line.device])
                for estimate, split in _splits(search.evaluator, variant, scaled):
                    found.setdefault(split.device_of_block.tobytes(), (estimate, split.device_of_block))
                    if search.progress >= 1 or not search.has_time_for(seconds):
                        break
        ranked += list(enumerate(blocks for _, blocks in sorted(found.values(), key=lambda pair: pair[0])))
    return [blocks for _, blocks in sorted(ranked, key=lambda pair: pair[0])]


def _splits(evaluator: Evaluator, stages: Stages, line: Line) -> Iterator[tuple[float, Split]]:
    if not is_pipelined(evaluator):
        if split := best_split(stages, line, np.inf if evaluator.uses_order else None):
            yield split.total if evaluator.uses_order else split.slowest, split
        return
    count, devices = evaluator.graph.microbatches, len(line.device)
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
