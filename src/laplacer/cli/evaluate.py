"""Score a saved plan again, as it was made or on another cluster or cost model.

  laplacer evaluate plan=out/inception/plan.json cluster=4xA100-nvlink
  laplacer evaluate plan=out/llama dry_run=true

Keys left out come from the copies that `place` kept beside the plan, or else from the plan.
"""

import warnings
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from laplacer.cli.config_file import CONFIG_FILE
from laplacer.cli.manifest import reading_one_run
from laplacer.cli.plan_folder import (
    GRAPH,
    GRAPH_SNAPSHOT,
    PLAN,
    Snapshot,
    plan_folder,
    read_snapshot,
    save_and_show,
)
from laplacer.cli.rescoring import despite_memory, fitted_by_earlier_count, rescore
from laplacer.cli.schema import ProblemKeys, group, key
from laplacer.cli.targets import build
from laplacer.cli.terminal import show
from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem import Cluster, Graph, Plan, load_plan
from laplacer.problem.batch_facts import batch_facts
from laplacer.problem.earlier_plans import carried_over
from laplacer.problem.files import as_path, is_json, located
from laplacer.problem.plan_cluster import check_made_for
from laplacer.problem.units import format_seconds
from laplacer.problem.yaml_files import read_yaml
from laplacer.sources.example import Example
from laplacer.sources.graphs import load_example
from laplacer.sources.options import (
    JOB_OPTIONS,
    KERNEL_OPTIONS,
    OPTIMIZER_COPIES,
    Options,
    facts_of,
    with_optimizer,
)

_TRACE_OPTIONS = ("batch_size", "sequence_length", "dtype", "training", "autocast", *JOB_OPTIONS)


@dataclass
class Config(ProblemKeys):
    plan: str = key("a plan.json, or the folder that holds it")
    graph: str = key("the graph that the plan was made for", "")
    cluster: str | None = key("a preset or a file", None)
    cost_model: Any = group("what a step time means", None)
    out: str | None = key("a folder for the plan with its new figures", None)
    dry_run: bool = key("run a step on fake tensors, and set its memory and traffic beside the plan's", False)


def run(given: Config) -> None:
    path = as_path(given.plan)
    path = path / PLAN if path.is_dir() else path
    with reading_one_run(path):
        saved = load_plan(path)
        snapshot = read_snapshot(saved, path)
        config = _completed(given, saved, path, snapshot)
        cluster = _load_cluster(given, config, saved, path, snapshot)
        graph = _load_graph(given, config, saved, path, snapshot)
        example = _load_model(given, saved, path, snapshot) if given.dry_run else None
    in_place = config.out and (as_path(config.out) / PLAN).resolve() == path.resolve()
    out = plan_folder(config, report=False, revised=[PLAN] if in_place else []) if config.out else None
    cost_model = build(config.cost_model, "cost_model", _partial_=True) if config.cost_model else None
    with located(path):
        carried = saved if saved.strategy else carried_over(saved, graph)
        try:
            plan = rescore(carried, graph, cluster, cost_model or saved.cost_model)
        except NoFitError as error:
            if out or not fitted_by_earlier_count(saved, graph, cluster):
                raise
            plan = despite_memory(carried, graph, cluster, cost_model or saved.cost_model, error)
    is_same_cluster = saved.cluster_fingerprint in ("", cluster.fingerprint)
    if carried is not saved:
        show("The model now traces to other ops. Each goes with its weights, its namesake or its input.")
    elif is_same_cluster and given == Config(plan=given.plan, out=given.out, dry_run=given.dry_run):
        _warn_if_figures_differ(plan, saved, path)
    change = f" ({plan.step_time / saved.step_time - 1:+.1%} now)" if saved.step_time else ""
    origin = f"{saved.cost_model} model, on {saved.cluster_name or 'its own cluster'}"
    if out:
        with out:
            save_and_show(plan, graph, cluster, config, out)
    else:
        print(f"{plan}\n")
    show(f"The file that was read says {format_seconds(saved.step_time)}{change}: {origin}.")
    if example:
        from laplacer.runtime.dry_run.comparison import dry_run  # it imports torch

        show("", *str(dry_run(example, plan, graph, cluster)).split("\n"))


def _warn_if_figures_differ(plan: Plan, saved: Plan, path: Path) -> None:
    now, then = ([one.step_time, *one.peak_memory] for one in (plan, saved))
    if len(now) != len(then) or not np.allclose(now, then, rtol=1e-6, atol=0):
        warnings.warn(
            f"{path} has other figures than these, though no key was changed. If you did not edit it, "
            "its op times or its cost model differ. Give the graph= and cost_model= that it was made with.",
            stacklevel=2,
        )


def _load_cluster(
    given: Config, config: Config, plan: Plan, path: Path, snapshot: Snapshot | None
) -> Cluster:
    if given.cluster or given.gpu or given.network:
        return config.load_cluster()
    if snapshot:
        return Cluster.from_dict(snapshot.cluster, plan.cluster_name)
    with located(f"{path} has no copy of its cluster"):
        cluster = config.load_cluster()
        if plan.cluster_fingerprint and not check_made_for(plan, cluster):
            raise LaplacerError(
                f"{config.cluster} is not the {plan.cluster_name or 'one'} that it was made for, or has "
                f"changed since. Add cluster=<that one>, or cluster={config.cluster} to score on it as it is."
            )
    return cluster


def _load_graph(given: Config, config: Config, plan: Plan, path: Path, snapshot: Snapshot | None) -> Graph:
    if snapshot and not given.graph and (copy := path.with_name(GRAPH_SNAPSHOT)).is_file():
        config = replace(config, graph=str(copy))
    graph, planned = config.load_graph(), str(plan.graph_info.get("optimizer"))
    if graph.fingerprint != plan.graph_fingerprint and not as_path(config.graph).is_file():
        graph = _traced_as_planned(graph, config, plan)
    # These options leave a graph's fingerprint as it is.
    unset = [key for key in KERNEL_OPTIONS if getattr(given, key) is None and key in plan.graph_info]
    graph = replace(graph, info={**graph.info, **{key: plan.graph_info[key] for key in unset}})
    return graph if given.optimizer or planned not in OPTIMIZER_COPIES else with_optimizer(graph, planned)


def _load_model(given: Config, plan: Plan, path: Path, snapshot: Snapshot | None) -> Example:
    """Load the model from the graph's own source, since the copy beside the plan holds no code."""
    with located(f"{path}: dry_run=true"):
        if "model_fingerprint" not in plan.graph_info:
            raise LaplacerError(
                f"its graph ({plan.graph_name}) was not traced from a PyTorch model, so there is nothing to "
                "run. Leave dry_run out, or place graph=hf:<model id> or graph=<module>:<factory>."
            )
        config = _completed(given, plan, path, snapshot, prefer_copy=False)
        recorded = {**plan.graph_info, "batch_size": _batch_size(plan)}
        options = config.graph_options()
        if given.graph or not snapshot:  # or else these are the very keys that made the graph
            options |= {name: recorded.get(name) for name in _TRACE_OPTIONS if options[name] is None}
        return load_example(config.graph, Options(**options))


def _traced_as_planned(graph: Graph, config: Config, plan: Plan) -> Graph:
    """A model's graph again, with the options that the plan records and `config` leaves out."""
    recorded, present = {**plan.graph_info, "batch_size": _batch_size(plan)}, facts_of(graph)
    options = {
        name: recorded[name]
        for name in _TRACE_OPTIONS
        if getattr(config, name) is None and recorded.get(name) not in (None, present.get(name))
    }
    return replace(config, **options).load_graph() if options else graph


def _batch_size(plan: Plan) -> Any:
    """The batch size in the input shapes of a traced model, or `None` if the plan has no shapes."""
    facts = batch_facts(plan.graph_info)
    try:
        shapes = {name: entry["shape"] for name, entry in plan.graph_info["inputs"].items()}
        return shapes[facts.input][facts.dim] if facts else next(filter(None, shapes.values()), [None])[0]
    except (LookupError, TypeError, AttributeError):  # `graph_info` may hold anything
        return None


def _completed(
    config: Config, plan: Plan, path: Path, snapshot: Snapshot | None, prefer_copy: bool = True
) -> Config:
    """The config, with the keys that it leaves out taken from the run that made the plan."""
    earlier: Any = dict(snapshot.keys) if snapshot else {}
    if not snapshot and path.name == PLAN and (beside := path.with_name(CONFIG_FILE)).is_file():
        earlier = read_yaml(beside)
    if not (isinstance(earlier, dict) and isinstance(earlier.get("graph"), str)):
        earlier = {"graph": plan.graph_name, "cluster": plan.cluster_name or None}
    copy = path.with_name(GRAPH)
    if prefer_copy and path.name == PLAN and not config.graph and (snapshot or copy.is_file()):
        # The source may have moved or changed, or be slow to trace. The copy has its options applied.
        workload = earlier["graph"] if is_json(Path(earlier["graph"])) else None  # it holds a cluster too
        earlier |= dict.fromkeys(config.graph_options())
        earlier |= {"graph": str(copy), "cluster": earlier.get("cluster") or workload}
    names = [entry.name for entry in fields(ProblemKeys)] + ["cost_model"]
    if config.cluster:
        names = [name for name in names if name not in ("gpu", "network")]  # those of the earlier cluster
    config = replace(config, **{n: earlier.get(n) for n in names if getattr(config, n) in (None, "")})
    if not config.graph:
        raise LaplacerError(f"{path} does not name its graph. Add graph=...")
    return config
