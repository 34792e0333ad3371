"""Quick probes of many choices, short runs of the placer on a few, and a long run on one."""

from collections import Counter, defaultdict
from itertools import chain

from laplacer.cost.step_model import Build, check_replicable
from laplacer.placers.budget import Budget
from laplacer.placers.choices.prospects import Prospect, prospects
from laplacer.placers.choices.request import Request
from laplacer.placers.choices.spending import RunPlacer
from laplacer.placers.choices.trials import Trial, Trials
from laplacer.placers.protocol import despite_interrupt
from laplacer.problem import Cluster, Graph, Plan

_PROBE_SHARE, _RESCUE_SHARE = 0.2, 0.6  # of the budget; the second while nothing fits
_MOST_PROBES = 96
_WORTHWHILE = 0.95  # more micro-batches must cut the step time, or the overflow, to this share
_PATIENCE = 2  # larger counts of micro-batches that gain too little, before the rest are skipped
_SHORTLISTED_OF_A_KIND, _WITHIN = 3, 1.5  # a shortlisted probe is within this factor of the best
_MARGIN = 0.95
_TRIAL_RUN_SHARE, _FEWEST_EVALUATIONS = 0.3, 200  # the share is of what the probes leave


def choose_and_place(
    graph: Graph, cluster: Cluster, request: Request, build: Build, run: RunPlacer, budget: Budget
) -> Plan:
    """With nothing to choose, this is one run of the placer."""
    trials, interrupted = Trials(graph, cluster, request, build, budget), False
    try:
        if shortlist := _shortlist(trials, _leaders(trials)):
            _run_placer(trials, shortlist, run)
    except KeyboardInterrupt:
        if not trials.results.has_a_plan:
            raise
        interrupted = True
    return despite_interrupt(lambda: trials.plan(interrupted))


def _leaders(trials: Trials) -> list[Trial]:
    request = trials.request
    if request.is_settled:
        only = trials.open(Prospect(request.choices(request.microbatches or 1)))
        return [only] if only else []
    if request.replicas != 1:
        check_replicable(trials.whole.evaluator)
    if request.replicas in (None, 1):
        trials.try_one_device()
    return _probe(trials, prospects(trials.whole.evaluator, request))


def _probe(trials: Trials, ranked: list[Prospect]) -> list[Trial]:
    """Returns the best few of each kind."""
    leaders: dict[str, list[Trial]] = defaultdict(list)
    microbatching, results, left_out = _MicrobatchGains(), trials.results, 0
    for prospect in ranked:
        kind = prospect.kind
        is_first, is_plain = kind not in leaders, kind == "data_parallel"
        share = _PROBE_SHARE if results.fits and not is_first else _RESCUE_SHARE
        if len(trials.probes) >= _MOST_PROBES:
            break
        # Data parallelism is held only against itself, since the plan reports the best of it.
        is_hopeless = not is_first and prospect.floor >= results.step_time(kind if is_plain else None)
        if (
            is_hopeless
            or (results.fits and prospect.is_large)
            or microbatching.has_ended(prospect)
            or trials.is_ruled_out(prospect)
        ):
            continue
        # Something must be opened, unless there is a plan already.
        is_late = trials.left(share)[0] <= 0 or not trials.has_time_to_probe(prospect, share)
        if (leaders and trials.is_spent(share)) or (is_late and (leaders or results.has_a_plan)):
            left_out += 1
            continue
        if (trial := trials.open(prospect)) is None:
            continue
        if is_plain or trials.left(share)[1] >= 1:
            trials.probe(trial, share)
        if microbatching.gains(trial):
            leaders[kind] = sorted([*leaders[kind], trial], key=lambda one: one.rank)[:_SHORTLISTED_OF_A_KIND]
    if left_out:
        what = "micro-batches" if trials.request.replicas == 1 else "replicas and micro-batches"
        trials.untried[f"{left_out} of {len(ranked)} choices of {what}"] = None
    return sorted(chain(*leaders.values()), key=lambda trial: trial.rank)


class _MicrobatchGains:
    """For each family of prospects, what more micro-batches have gained. They make the search slower."""

    def __init__(self) -> None:
        self._ranks: dict[object, dict[int, tuple[float, float]]] = defaultdict(dict)  # ranks, by count
        self._misses = Counter[object]()
        self._ended_at: dict[object, int] = {}

    def has_ended(self, prospect: Prospect) -> bool:
        """A deep pipeline may gain where a shallow one did not, so the likeliest count is always tried."""
        last = self._ended_at.get(prospect.family, float("inf"))
        return prospect.choices.microbatches > last and not prospect.is_likeliest

    def gains(self, trial: Trial) -> bool:
        """Take note of a probe, and say whether it is clearly better than those with fewer micro-batches."""
        family, count = trial.prospect.family, trial.prospect.choices.microbatches
        fewer = min((rank for other, rank in self._ranks[family].items() if other < count), default=None)
        part = int(fewer is not None and fewer[0] == 0)  # the overflow decides until a probe fits
        gains = fewer is None or (trial.rank[0] <= fewer[0] and trial.rank[part] < _WORTHWHILE * fewer[part])
        if gains:
            self._ranks[family][count] = trial.rank
        self._misses[family] = (self._misses[family] + part) * (not gains)
        if trial.prospect.kind == "data_parallel" and trial.rank[0] == 0:
            self._ended_at[family] = 0  # replicas of one device gain only memory from micro-batches
        elif self._misses[family] == _PATIENCE:
            self._ended_at[family] = count
        return gains


def _shortlist(trials: Trials, leaders: list[Trial]) -> list[Trial]:
    """The choices on which the placer might beat what the probes found."""
    if not trials.results.fits:
        return leaders[:1]
    placeable = [trial for trial in leaders if trial.prospect.kind != "data_parallel" and trial.probe]
    if trials.request.replicas is None:
        for trial in placeable[:1]:
            trials.tune_probe(trial)
        best = trials.results.step_time()
        placeable = [trial for trial in placeable if trial.step.evaluator.lower_bound() < best]
    return [trial for trial in placeable if trial.rank[1] <= _WITHIN * placeable[0].rank[1]]


def _run_placer(trials: Trials, shortlist: list[Trial], run: RunPlacer) -> None:
    """A probe says little about what a placer makes of a choice, so trial runs pick one for the long run."""
    (seconds, evaluations), times = trials.left(), dict[Trial, float]()
    if len(shortlist) > 1 and evaluations >= _FEWEST_EVALUATIONS:
        share = _TRIAL_RUN_SHARE / len(shortlist)
        gain = 1.0  # the lowest ratio of a trial run's time to its probe's
        for trial in shortlist:
            # A choice runs if it could win by gaining twice what any has, and a little more.
            has_hope = not times or _MARGIN * gain**2 * trial.rank[1] <= min(times.values())
            # A placer may overrun so small a budget. The long run still gets half.
            if has_hope and trials.left()[0] >= seconds / 2 > 0:
                times[trial] = trials.run(trial, run, share * seconds, share * evaluations, thorough=False)
                gain = min(1.0, *(time / (done.rank[1] or 1.0) for done, time in times.items()))
    may_stop = trials.results.has_a_plan and (trials.request.replicas is None or times)
    if not (trials.is_spent() and may_stop):
        trials.run(
            min(times, key=times.__getitem__, default=shortlist[0]), run, *trials.left(), thorough=True
        )
    elif not times:
        trials.untried["the placer"] = None
