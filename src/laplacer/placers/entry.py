"""`laplacer.place`: from a graph and a cluster to a plan, with any placer and any cost model."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from numbers import Integral

from laplacer.cost import COST_MODELS, Scorer, Simulator
from laplacer.cost.adapter import as_cost_model
from laplacer.cost.generation import with_generation
from laplacer.cost.model import CostModel
from laplacer.cost.strategies.job import Job
from laplacer.cost.threads import using_threads
from laplacer.errors import LaplacerError, NoFitError, suggest
from laplacer.lowering.modules import by_modules
from laplacer.lowering.strategies.anatomy import what_is_lacking
from laplacer.placers.budget import Budget
from laplacer.placers.catalog import placer_named
from laplacer.placers.choices.request import Request, request_of
from laplacer.placers.choices.search import choose_and_place
from laplacer.placers.protocol import (
    Placer,
    SearchPlacer,
    Start,
    despite_interrupt,
    name_of,
    run_search,
)
from laplacer.placers.strategies.advice import strategy_remedy
from laplacer.placers.strategies.entry import place_strategy
from laplacer.placers.warm_start import improves_a_start, start_from
from laplacer.problem import Cluster, Graph, Plan, Strategy
from laplacer.problem.batch_facts import batch_facts, is_split, splits_exactly
from laplacer.problem.files import PathLike
from laplacer.problem.plan_summary import BATCH_IS_SETTLED
from laplacer.problem.strategy import as_strategy

CostModelFactory = Callable[[Graph, Cluster], Scorer]


def place(
    graph: Graph,
    cluster: Cluster,
    placer: str | Placer = "lpca_gat",
    budget: Budget | None = None,
    seed: int = 0,
    *,
    cost_model: str | CostModelFactory = "stream",
    microbatches: int | str | None = None,
    replicas: int | str = 1,
    granularity: str = "op",
    warm_start: PathLike | None = None,
    processes: str | None = None,
    strategy: Strategy | str | None = None,
) -> Plan:
    """Find a plan that fits, or raise `NoFitError`. Ctrl-C returns the best plan so far.

    `placer` is a built-in's name or any object with `place(simulator, budget, seed)`. `cost_model`
    is a name, or a function from a graph and a cluster to an object with `step_times` and `fits`.
    `microbatches` splits the batch to pipeline it; "auto" spends a part of the budget on choosing the count.
    `replicas` splits it among data-parallel copies; "auto" also chooses `microbatches`, unless given.
    "auto" leaves the batch whole if a split would change the model's result.
    `granularity="module"` keeps layers whole, for `plan.to_device_map()` and `plan.to_split_spec()`.
    `warm_start` is a folder of earlier results; the search starts from the one with the nearest graph.
    `processes` says how the plan will run: in "one" process, or one "per_device" under `torchrun`. By default
    it is one, unless there are replicas or several hosts.
    `strategy` plans a large model by data, tensor and pipeline parallelism, in place of single ops: "auto",
    or a `Strategy` whose open fields are searched. Then the placer only orders unequal devices.
    """
    method = placer_named(placer) if isinstance(placer, str) else placer
    budget = Budget() if budget is None else budget
    _check_arguments(graph, cluster, method, budget, seed)
    if strategy is not None:
        _refuse_beside_a_strategy(
            microbatches=microbatches is not None or graph.microbatches > 1,
            replicas=replicas != 1,
            granularity=granularity != "op",
            warm_start=warm_start is not None,
            processes=processes not in (None, "per_device"),
            cost_model=not is_stream_model(cost_model),
        )
        place_stages = partial(place, placer=method, seed=seed, processes="per_device")
        plan = place_strategy(Job(graph, cluster), as_strategy(strategy), budget, place_stages)
        return _finished(plan, graph, int(seed))
    start = None if warm_start is None else start_from(warm_start, method, replicas)
    request = request_of(graph, cluster, granularity, microbatches, replicas, processes)
    build = partial(build_cost_model, cost_model)
    if request.granularity == "module":
        import_module("laplacer.lowering.blocks")  # SciPy's graphs are slow to import, and imports are free

    def run(model: CostModel, part: Budget, resume: Start | None) -> Plan:
        return _run(method, model, part, int(seed), resume or start)

    try:
        with using_threads(budget.threads):
            plan = choose_and_place(graph, cluster, request, build, run, budget)
    except NoFitError as error:
        raise NoFitError(
            " ".join([error.args[0], *_remedies(graph, cluster, request)]), error.proved
        ) from None
    if plan.microbatches == 1 and (microbatches is not None or graph.batch_size == 1):
        plan = replace(plan, details={**plan.details, BATCH_IS_SETTLED: True})
    return despite_interrupt(lambda: _finished(with_generation(plan, graph, cluster), graph, int(seed)))


def is_stream_model(cost_model: str | CostModelFactory) -> bool:
    """Whether it is the stream model: its name, its class, or the partial call that a config makes."""
    return getattr(cost_model, "func", cost_model) in (Simulator.name, Simulator)


def _refuse_beside_a_strategy(**is_given: bool) -> None:
    fields = {"microbatches": ", and set its microbatch_size", "replicas": ", and set its field data"}
    for name in filter(is_given.get, is_given):
        raise LaplacerError(f"{name} has no use with a strategy. Leave it out{fields.get(name, '')}.")


def _remedies(graph: Graph, cluster: Cluster, request: Request) -> Iterator[str]:
    """Remedies for a graph that does not fit, beyond those that a placer knows of."""
    if request.granularity == "module":
        parts = by_modules(graph.whole)[0].num_groups
        yield f"Whole modules leave {parts} parts to place; granularity=op cuts finer."
    has_room = graph.state_bytes.sum() < cluster.memory.sum()
    may_split = graph.batch_size != 1 and splits_exactly(graph.info)
    if request.microbatches == 1 and has_room and may_split:
        yield "With microbatches=auto, the activations need less."
    if not what_is_lacking(graph) and all(device.known_kind for device in cluster.devices):
        yield strategy_remedy(Job(graph.whole, cluster))


def _finished(plan: Plan, graph: Graph, seed: int) -> Plan:
    plan = replace(plan, seed=seed, versions=_versions())
    if (facts := batch_facts(graph.info)) and is_split(plan):
        facts.warn_if_inexact(plan)
    return plan


def build_cost_model(cost_model: str | CostModelFactory, graph: Graph, cluster: Cluster) -> CostModel:
    if isinstance(cost_model, str):
        if cost_model.casefold() not in COST_MODELS:
            raise LaplacerError(f"there is no cost model {cost_model!r}. {suggest(cost_model, COST_MODELS)}")
        cost_model = COST_MODELS[cost_model.casefold()]
    if not callable(cost_model):
        raise LaplacerError(
            f"cost_model is a {type(cost_model).__name__}. "
            "Give a name, or a class that takes a graph and a cluster."
        )
    return as_cost_model(cost_model(graph, cluster), graph, cluster)


def _check_arguments(graph: object, cluster: object, placer: object, budget: object, seed: object) -> None:
    for label, value, kind, remedy in (
        ("graph", graph, Graph, "laplacer.load_graph(name) or laplacer.trace(model, args)"),
        ("cluster", cluster, Cluster, "laplacer.load_cluster(name)"),
        ("budget", budget, Budget, "laplacer.Budget(seconds=20)"),
    ):
        if not isinstance(value, kind):
            raise LaplacerError(f"{label} is a {type(value).__name__}. Make one with {remedy}.")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise LaplacerError(f"seed = {seed!r}. Give a whole number from 0 to 2**63 - 1.")
    if isinstance(placer, type) or not hasattr(placer, "place"):
        raise LaplacerError(
            f"placer = {placer!r}. Give a name, or an instance with place(simulator, budget, seed)."
        )


def _run(placer: Placer, model: CostModel, budget: Budget, seed: int, start: Start | None) -> Plan:
    """The plan of a placer from outside is scored again rather than believed."""
    if start and improves_a_start(placer):
        return run_search(placer, model, budget, seed, start)
    if isinstance(placer, SearchPlacer):
        return placer.place(model, budget, seed)
    name, scored = name_of(placer), model.rows_scored
    claimed = placer.place(model, budget, seed)
    if not isinstance(claimed, Plan):
        raise LaplacerError(f"{name} returned a {type(claimed).__name__}. Return simulator.plan(assignment).")
    try:
        plan = despite_interrupt(lambda: model.plan(*claimed.resolve(model.graph)))
    except NoFitError as error:
        raise NoFitError(f"{name} returned a bad plan: {error}") from None
    kept = {key: getattr(claimed, key) for key in ("curve", "details")}
    kept["interrupted"] = claimed.interrupted or plan.interrupted
    evaluations = max(claimed.evaluations, model.rows_scored - scored)
    return replace(plan, placer=name, seed=seed, evaluations=evaluations, **kept)


@cache
def _versions() -> dict[str, str]:
    libraries = ("laplacer", "numpy", "numba", "torch")
    return {"python": platform.python_version()} | {library: version(library) for library in libraries}
