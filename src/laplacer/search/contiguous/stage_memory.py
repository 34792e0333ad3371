"""The activation memory of every run of blocks, as the stream model would count it on one device."""

import math
from typing import NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.walk import clear
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Bools, Floats, Ints, floats, ints, positions, row_starts
from laplacer.timing import later

_BEYOND_ANY_DEVICE = 1.5  # stages this much larger than the largest device are not measured


class _Uses(NamedTuple):
    """Block b needs `tensor[u]` from step `first[u]` through `last[u]`, for u in its row."""

    start: Ints
    tensor: Ints
    first: Ints
    last: Ints
    size: Floats  # (tensors,)
    turn: int  # the step of the first backward op


class _Profile(NamedTuple):
    """One growing stage's memory over the steps, in chunks so that only changed ones are rescanned."""

    owner: Ints  # (tensors,) the first block of the stage for which `born` and `dies` hold
    born: Ints
    dies: Ints
    change: Floats  # (chunks, steps in a chunk)
    stale: Bools  # (chunks,)
    total: Floats
    highest: Floats


def stage_activations(evaluator: Evaluator, block: Ints, state: Floats) -> tuple[Floats, Floats]:
    """`Stages.peak` and `Stages.held`, given each op's block and the state up to each cut."""
    graph, cuts = evaluator.graph.whole, len(state)
    width = 1 << max(3, int(math.log2(graph.num_ops) / 2) - 1)
    chunks = graph.num_ops // width + 1
    profile = _Profile(
        owner=np.full(graph.num_tensors, -1, np.int32),
        born=np.zeros(graph.num_tensors, np.int32),
        dies=np.zeros(graph.num_tensors, np.int32),
        change=np.zeros((chunks, width)),
        stale=np.zeros(chunks, bool),
        total=np.zeros(chunks),
        highest=np.zeros(chunks),
    )
    peak, held = np.full((cuts, cuts), np.inf), np.zeros((cuts, cuts))
    limit = _BEYOND_ANY_DEVICE * evaluator.cluster.memory.max()
    _sweep(_list_uses(evaluator, block, cuts - 1), profile, state, limit, peak, held)
    return peak, held


def _list_uses(evaluator: Evaluator, block: Ints, blocks: int) -> _Uses:
    """A producer keeps its tensor until the last read of the same pass: by then a stage has sent it."""
    graph, (producers, readers) = evaluator.graph.whole, evaluator.graph.whole.edges
    order = evaluator.order[evaluator.order < graph.num_ops]
    when = positions(order)
    sent = np.full(graph.num_tensors, graph.num_ops - 1)
    same_pass = graph.backward[producers] == graph.backward[readers]
    np.minimum.at(sent, graph.read_tensor, when[readers])
    np.maximum.at(sent, graph.read_tensor[same_pass], when[readers[same_pass]])
    ops = np.concatenate([graph.tensor_producer, readers])
    by_block = np.argsort(block[ops], kind="stable")
    return _Uses(
        start=row_starts(block[ops], blocks),
        tensor=ints(np.concatenate([np.arange(graph.num_tensors), graph.read_tensor])[by_block]),
        first=ints(when[ops][by_block]),
        last=ints(np.concatenate([sent, when[readers]])[by_block]),
        size=floats(evaluator.tables.size[: graph.num_tensors]),
        turn=int(graph.backward[order].argmax()),
    )


@step
def _occupy(profile: _Profile, first: int, end: int, size: float, turn: int) -> float:
    """Add `size` bytes from step `first` up to `end`. Returns what that adds just before the turn."""
    width = profile.change.shape[1]
    profile.change[first // width, first % width] += size
    profile.change[end // width, end % width] -= size
    profile.stale[first // width] = profile.stale[end // width] = True
    return size * (first < turn <= end - 1)


@step
def _highest_level(profile: _Profile) -> float:
    level = peak = 0.0
    for chunk in range(len(profile.stale)):
        if profile.stale[chunk]:
            total = highest = 0.0
            for here in range(profile.change.shape[1]):
                total += profile.change[chunk, here]
                highest = later(highest, total)
            profile.total[chunk], profile.highest[chunk], profile.stale[chunk] = total, highest, False
        peak = later(peak, level + profile.highest[chunk])
        level += profile.total[chunk]
    return peak


@kernel
def _sweep(uses: _Uses, profile: _Profile, state: Floats, limit: float, peak: Floats, held: Floats) -> None:
    """From each cut, add block after block. A tensor lives from the stage's first use through its last."""
    for begin in range(len(state) - 1):
        clear(profile.change)
        clear(profile.total)
        clear(profile.highest)
        waiting = 0.0
        for end in range(begin + 1, len(state)):
            for use in range(uses.start[end - 1], uses.start[end]):
                tensor, born, dies = uses.tensor[use], uses.first[use], uses.last[use]
                size, old_born, old_dies = uses.size[tensor], profile.born[tensor], profile.dies[tensor]
                if profile.owner[tensor] == begin:
                    if old_born <= born and dies <= old_dies:
                        continue
                    waiting += _occupy(profile, old_born, old_dies + 1, -size, uses.turn)
                    born, dies = min(born, old_born), max(dies, old_dies)
                waiting += _occupy(profile, born, dies + 1, size, uses.turn)
                profile.owner[tensor], profile.born[tensor], profile.dies[tensor] = begin, born, dies
            peak[begin, end], held[begin, end] = _highest_level(profile), waiting
            if state[end] - state[begin] + peak[begin, end] > limit:
                break
