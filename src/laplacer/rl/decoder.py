"""Guided list decoding: a rule for the list scheduler, which samples each group's device from the policy.

    logit(group, d) = bias[group, d] + weights[group] · features(group, d)

The features describe the schedule built so far; the network supplies the weights. The loop also
records the gradient of each choice's log-probability, so torch never sees the samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import clear, copy_into
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats
from laplacer.rl.features import FEATURES, Outlook, describe, note_choice, reset_outlook
from laplacer.rl.hints import Hints
from laplacer.rl.softmax import draw
from laplacer.search.random_state import RandomState
from laplacer.search.scheduling.loop import list_scheduler, place_next
from laplacer.search.scheduling.partial_schedule import UNPLACED, PartialSchedule, reset_schedule
from laplacer.search.scheduling.ranked import Ranking, list_starts, promise_room
from laplacer.timing import later

Singles = NDArray[np.float32]


class Guide(NamedTuple):
    weights: Singles  # (groups, features)
    bias: Singles  # (groups, devices)


class Decoder(NamedTuple):
    ranking: Ranking
    hints: Hints
    guide: Guide
    outlook: Outlook
    random: RandomState
    greedy: bool


class Samples(NamedTuple):
    assignments: Index  # (samples, groups)
    starts: Floats  # (samples, ops) along the ranking
    weight_scores: Singles  # (samples, groups, features): ∂ log p(choice) / ∂ weights
    bias_scores: Singles  # (samples, groups, devices)


class Paused(NamedTuple):
    """A decoding whose choices come from outside, one at a time."""

    ranking: Ranking
    hints: Hints
    outlook: Outlook
    starts: Floats  # (ops,) along the ranking, once all are placed


def new_samples(tables: Tables, count: int, scores: bool) -> Samples:
    groups, devices = len(tables.state), len(tables.capacity)
    return Samples(
        np.empty((count, groups), np.uint32),
        np.empty((count, len(tables.group_of))),
        np.empty((count, groups * scores, len(FEATURES)), np.float32),
        np.empty((count, groups * scores, devices), np.float32),
    )


@step
def _fill_logits(outlook: Outlook, guide: Guide, group: int) -> None:
    for device in range(len(outlook.chance)):
        logit = guide.bias[group, device]
        for feature in range(outlook.features.shape[1]):
            logit += guide.weights[group, feature] * outlook.features[device, feature]
        outlook.chance[device] = logit if outlook.open[device] else -np.inf


@step
def _record(outlook: Outlook, chosen: int, weight_score: Singles, bias_score: Singles) -> None:
    """For a softmax, the gradient is the chosen device's features less their expectation."""
    clear(weight_score)
    for device in range(len(bias_score)):
        surprise = bias_score[device] = (device == chosen) - outlook.chance[device]
        for feature in range(len(weight_score)):
            weight_score[feature] += np.float32(surprise) * outlook.features[device, feature]


@step
def _forget_choices(schedule: PartialSchedule, outlook: Outlook) -> None:
    for group in range(len(schedule.assignment)):
        schedule.assignment[group] = UNPLACED
    reset_outlook(outlook)


@step
def _choose(
    tables: Tables, schedule: PartialSchedule, rule: tuple[Decoder, Singles, Singles], here: int
) -> tuple[int, int]:
    (ranking, hints, guide, outlook, random, greedy), weight_scores, bias_scores = rule
    op = ranking.ops[here]
    group = tables.group_of[op]
    device = schedule.assignment[group]
    if device == UNPLACED:
        describe(tables, ranking, hints, schedule, outlook, op)
        _fill_logits(outlook, guide, group)
        device = np.uint32(draw(outlook.chance, len(outlook.chance), random, greedy))
        note_choice(tables, hints, outlook, schedule.assignment, group, device)
        promise_room(tables, ranking, schedule, op, device)
        if len(bias_scores):
            _record(outlook, device, weight_scores[group], bias_scores[group])
    return op, device


_run = list_scheduler(_choose)


@kernel
def decode(tables: Tables, schedule: PartialSchedule, decoder: Decoder, out: Samples) -> None:
    for sample in range(len(out.assignments)):
        _forget_choices(schedule, decoder.outlook)
        _run(tables, schedule, (decoder, out.weight_scores[sample], out.bias_scores[sample]))
        copy_into(out.assignments[sample], schedule.assignment)
        list_starts(schedule, out.starts[sample])


@kernel
def decode_to_next_choice(
    tables: Tables, schedule: PartialSchedule, paused: Paused, here: int, device: int
) -> int:
    """Give the device to the group of the op at `here` in the ranking, and go on to the next new group.

    Returns that group's place in the ranking, with its features in the outlook, or else the number of ops.
    `here` = -1 begins a new schedule.
    """
    ranking, hints, outlook, starts = paused
    if here < 0:
        _forget_choices(schedule, outlook)
        reset_schedule(tables, schedule)
    else:
        op = ranking.ops[here]
        note_choice(tables, hints, outlook, schedule.assignment, tables.group_of[op], device)
        promise_room(tables, ranking, schedule, op, device)
    for place in range(max(here, 0), len(starts)):
        op = ranking.ops[place]
        chosen = np.int64(device if place == here else schedule.assignment[tables.group_of[op]])
        if chosen == UNPLACED:
            describe(tables, ranking, hints, schedule, outlook, op)
            return place
        place_next(tables, schedule, paused, place, op, chosen)
    list_starts(schedule, starts)
    return len(starts)


@kernel
def delays_after(
    tables: Tables, ranking: Ranking, ranks: Floats, starts: Floats, discount: float, out: Floats
) -> None:
    """Blame each group for how much the projected end slipped soon after its ops, `(samples, groups)`.

    The projected end is the latest start + rank so far. One reward for a thousand choices teaches
    little about each; this sum forgets what happens far down the ranking, which a choice hardly affects.
    `starts` is overwritten.
    """
    for sample in range(len(starts)):
        row, projected, blame = starts[sample], 0.0, 0.0
        for here in range(len(row)):
            row[here] = later(row[here] + ranks[ranking.ops[here]] - projected, 0.0)
            projected += row[here]
        clear(out[sample])
        for here in range(len(row) - 1, -1, -1):
            blame, group = row[here] + discount * blame, tables.group_of[ranking.ops[here]]
            out[sample, group] += blame / (tables.member_start[group + 1] - tables.member_start[group])
