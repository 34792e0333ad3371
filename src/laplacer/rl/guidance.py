"""Using a saved policy without training it: its cuts, and its decoder's plans for contracted graphs."""

from functools import partial

import numpy as np
import torch

from laplacer.problem.arrays import Floats
from laplacer.rl.cuts.network import CutNetwork, prediction_seconds
from laplacer.rl.outside_encoder import EncoderFactory
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import SavedPolicy, load_policy
from laplacer.rl.reinforce import as_singles
from laplacer.rl.trainer import greedy_pass, pass_seconds
from laplacer.search import Search, clock
from laplacer.search.annealing.stream import moves_left
from laplacer.search.multilevel.coarse_model import CoarseModel
from laplacer.search.multilevel.coarse_search import CoarseSearch
from laplacer.search.multilevel.contraction import GroupGraph, contract, group_graph
from laplacer.search.multilevel.descent import level_sizes, search_in_levels
from laplacer.search.pipeline import score_other_schedules
from laplacer.search.starts import on_one_device

_FEWEST_MOVES, _STARVED = 200, 8  # of the annealer; the second is for each op and device
_PASS_SHARE = 0.08  # the most of a budget that decoding the real problem may take
_MOST_LEVELS = 5  # that `decode_levels` contracts to
_FEWEST_SECONDS = 0.1  # of a level. In less, annealing makes better use of the time that a pass takes


def read_policy(path: str, encoder: EncoderFactory | None) -> SavedPolicy:
    """As for the shipped policy, the budget's clock stands still: this is no work on the problem."""
    with clock.stopped(), isolated_torch(0):
        return load_policy(path, encoder)


def predict_cuts(network: CutNetwork, search: Search, groups: GroupGraph) -> Floats | None:
    """A prediction is of no use unless it leaves time to search."""
    seconds = prediction_seconds(search.evaluator, network)
    if not len(groups.source) or not search.may_begin("the policy", 2 * seconds):
        return None
    with isolated_torch(search.seed):
        return network.predict(search.evaluator, groups)


def guided_search(saved: SavedPolicy, cuts: CutNetwork, search: Search) -> None:
    """The decoder starts the first level or, where annealing would starve, the real problem."""
    evaluator, moves = search.evaluator, moves_left(search)
    is_starved = _FEWEST_MOVES < moves < _STARVED * evaluator.graph.num_ops * evaluator.cluster.num_devices
    seconds_left = search.max_seconds - search.seconds
    if is_starved and pass_seconds(evaluator, saved.policy) < _PASS_SHARE * seconds_left:
        search.score(on_one_device(evaluator))
        _decode_start(saved, search, search)
        search_in_levels(search, partial(predict_cuts, cuts))
    else:
        search_in_levels(search, partial(predict_cuts, cuts), partial(_decode_start, saved, search))


def _decode_start(saved: SavedPolicy, search: Search, level: Search) -> None:
    """One greedy pass on a level of a search, noted in the search's details."""
    if level.solved or level.max_seconds - level.seconds < _FEWEST_SECONDS:
        return
    if level.exhausted or not level.has_time_for(2 * pass_seconds(level.evaluator, saved.policy)):
        search.leave_out("the policy")
        return
    with isolated_torch(search.seed):
        plan = greedy_pass(level, saved.design.prepare(level.evaluator), saved.policy)
    score_other_schedules(level, plan.assignment, plan.order)
    if isinstance(level, CoarseSearch):
        plan = level.hand_over(plan)
    search.details.update(episodes=1, policy_step_time=None if plan.overflow else plan.step_time)


def decode_levels(saved: SavedPolicy, search: Search, reorder: bool) -> None:
    """One greedy pass on the graph as it is, and one on each of a few contractions by the predicted cuts."""
    evaluator = search.evaluator
    if not search.may_begin("the policy", pass_seconds(evaluator, saved.policy)):
        return
    instance = saved.design.prepare(evaluator)
    plan = greedy_pass(search, instance, saved.policy, reorder)
    if saved.cuts and evaluator.rule == "stream" and not search.solved:
        _decode_contractions(saved, saved.cuts, search, reorder)
    if reorder and search.incumbent.rank < plan.rank and not search.exhausted:
        best = search.incumbent
        with torch.no_grad():
            priorities = as_singles(saved.policy(instance).order)
        search.score(
            best.assignment,
            instance.sequence(priorities, best.assignment[None], best.order[None], None).orders,
        )


def _decode_contractions(saved: SavedPolicy, cuts: CutNetwork, search: Search, reorder: bool) -> None:
    evaluator, sizes = search.evaluator, level_sizes(search.evaluator, _MOST_LEVELS)
    if not sizes or search.exhausted:
        return
    groups = group_graph(evaluator)
    if (odds := predict_cuts(cuts, search, groups)) is None:
        return
    seconds = pass_seconds(evaluator, saved.policy)
    for size in sizes:
        if search.affordable(2) < 2 or search.exhausted or not search.has_time_for(seconds):
            return
        model = CoarseModel(evaluator, contract(groups, np.argsort(odds, kind="stable"), size))
        level = CoarseSearch(search, model)
        plan = greedy_pass(level, saved.design.prepare(level.evaluator), saved.policy, reorder)
        score_other_schedules(level, plan.assignment, plan.order)
        level.hand_over(level.incumbent)
