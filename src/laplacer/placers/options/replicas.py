"""`replicas=`: quick probes of many shapes, short runs of the placer on a few, and a long run on one."""

from collections import defaultdict
from itertools import chain, zip_longest
from typing import Any

from laplacer.cost import CostModel, Simulator
from laplacer.cost.replicas import check_replicas, check_stream_model
from laplacer.placers.budget import Budget
from laplacer.placers.options.probing import one_device
from laplacer.placers.options.replica_shapes import Shape, shapes
from laplacer.placers.options.replica_trials import Trial, Trials
from laplacer.placers.options.spending import RESCUE_SHARE, RunPlacer, is_auto, is_large
from laplacer.placers.protocol import despite_interrupt
from laplacer.problem import Plan

_PROBE_SHARE = 0.2  # of the budget
_MOST_PROBES = 96
_SHORTLISTED_OF_A_KIND, _WITHIN = 3, 1.5  # a shortlisted probe is within this factor of the best
_MARGIN = 0.95
_TRIAL_RUN_SHARE, _FEWEST_EVALUATIONS = 0.3, 200  # the share is of what the probes leave


def place_replicas(
    model: CostModel, run: RunPlacer, budget: Budget, replicas: Any, microbatches: Any
) -> Plan:
    """Each count is a number or "auto"."""
    graph, cluster = model.graph, model.cluster
    split = None if is_auto(microbatches) else graph.split_batch(microbatches).microbatches
    count = None if is_auto(replicas) else check_replicas(graph, cluster, replicas, split or 1)
    trials, interrupted = Trials(graph, cluster, budget, is_open=count is None), False
    whole = check_stream_model(model)
    try:
        if trials.is_open:
            trials.alone = one_device(Simulator(graph, cluster, split) if (split or 1) > 1 else whole)
        if shortlist := _shortlist(trials, _probe(trials, shapes(whole, count, split))):
            _run_placer(trials, shortlist, run)
    except KeyboardInterrupt:
        if not (trials.best or trials.alone):
            raise
        interrupted = True
    return despite_interrupt(lambda: trials.plan(interrupted))


def _probe(trials: Trials, ranked: list[Shape]) -> list[Trial]:
    """The kinds take turns, each from its plainest shape. Returns the best few of each kind."""

    def is_slow(shape: Shape) -> bool:
        return is_large(trials.graph.num_ops, shape.microbatches)

    plain, alone, mixed = (
        sorted((shape for shape in ranked if shape.kind == kind), key=is_slow)
        for kind in ("data_parallel", "placement", "mixed")
    )
    widest = max(plain, key=lambda shape: (len(shape.layout), -shape.microbatches), default=None)
    plain.sort(key=lambda shape: shape is not widest)
    alone.sort(key=lambda shape: shape.microbatches > 1)
    leaders: dict[str, list[Trial]] = defaultdict(list)
    left_out = 0
    settled = set()  # replicas of one device gain only memory from more micro-batches
    for shape in filter(None, chain(*zip_longest(plain, alone, mixed))):
        is_first = shape.kind not in leaders
        share = _PROBE_SHARE if trials.best and not is_first else RESCUE_SHARE
        if len(trials.probes) >= _MOST_PROBES:
            break
        # Data parallelism is held only against itself, since the plan reports the best of it.
        rival = trials.best.get(shape.kind) if shape.kind == "data_parallel" else trials
        is_hopeless = not is_first and rival and shape.floor >= rival.step_time
        if is_hopeless or (trials.best and is_slow(shape)) or shape.layout.shape in settled:
            continue
        # Something must be opened, unless there is a plan already.
        is_late = trials.left(share)[0] <= 0 or not trials.has_time_to_probe(shape, share)
        if (leaders and trials.is_spent(share)) or (is_late and (leaders or trials.alone)):
            left_out += 1
            continue
        if (trial := trials.open(shape)) is None:
            continue
        if shape.kind == "data_parallel" or trials.left(share)[1] >= 1:
            trials.probe(trial, share)
        if shape.kind == "data_parallel" and trial.probe:
            settled.add(shape.layout.shape)
        rivals = sorted([*leaders[shape.kind], trial], key=lambda trial: trial.rank)
        leaders[shape.kind] = rivals[:_SHORTLISTED_OF_A_KIND]
    if left_out:
        trials.untried[f"{left_out} of {len(ranked)} choices of replicas and micro-batches"] = None
    return sorted(chain(*leaders.values()), key=lambda trial: trial.rank)


def _shortlist(trials: Trials, leaders: list[Trial]) -> list[Trial]:
    """The shapes on which the placer might beat what the probes found."""
    if not trials.best:
        return leaders[:1]
    placeable = [trial for trial in leaders if trial.shape.kind != "data_parallel"]
    if trials.is_open:
        for trial in placeable[:1]:
            if trial.probe and trial.replicas and not trials.is_spent():
                trials.offer(trial, trial.probe, thorough=True)
        placeable = [trial for trial in placeable if trial.simulator._bound < trials.step_time]
    return [trial for trial in placeable if trial.rank[1] <= _WITHIN * placeable[0].rank[1]]


def _run_placer(trials: Trials, shortlist: list[Trial], run: RunPlacer) -> None:
    """A probe says little about what a placer makes of a shape, so trial runs pick one for the long run."""
    (seconds, evaluations), times = trials.left(), dict[Trial, float]()
    if len(shortlist) > 1 and evaluations >= _FEWEST_EVALUATIONS:
        share, gain = (
            _TRIAL_RUN_SHARE / len(shortlist),
            1.0,
        )  # the lowest ratio of a trial run's time to its probe's
        for trial in shortlist:
            # A shape runs if it could win by gaining twice what any has, and a little more.
            has_hope = not times or _MARGIN * gain**2 * trial.rank[1] <= min(times.values())
            # A placer may overrun so small a budget. The long run still gets half.
            if has_hope and trials.left()[0] >= seconds / 2 > 0:
                times[trial] = trials.search(trial, run, share * seconds, share * evaluations, thorough=False)
                gain = min(1.0, *(time / (done.rank[1] or 1.0) for done, time in times.items()))
    if not (trials.is_spent() and (trials.best or trials.alone) and (trials.is_open or times)):
        winner = min(times, key=times.__getitem__, default=shortlist[0])
        trials.search(winner, run, *trials.left(), thorough=True)
    elif not times:
        trials.untried["the placer"] = None
