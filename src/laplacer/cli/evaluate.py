"""Score a saved plan again, as it was made or on another cluster or cost model.

  laplacer evaluate plan=out/inception/plan.json cluster=4xA100-nvlink

Keys left out come from the files that `place` wrote beside the plan, or else from the plan.
"""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from laplacer.cli.folders import CONFIG_FILE, writable_folder
from laplacer.cli.plan_folder import FILES, GRAPH, PLAN, save_and_show
from laplacer.cli.schema import ProblemKeys, group, key
from laplacer.cli.targets import build
from laplacer.cost.replicas import check_stream_model, rescore_replicas
from laplacer.errors import LaplacerError, NoFitError
from laplacer.placers.entry import CostModelFactory, build_cost_model
from laplacer.problem import Cluster, Graph, Plan, load_plan
from laplacer.problem.files import as_path, is_json, located
from laplacer.problem.units import format_seconds
from laplacer.problem.yaml_files import read_yaml


@dataclass
class Config(ProblemKeys):
    plan: str = key("a plan.json, or the folder that holds it")
    graph: str = key("the graph that the plan was made for", "")
    cluster: str | None = key("a preset or a file", None)
    cost_model: Any = group("what a step time means", None)
    out: str | None = key("a folder for the plan with its new figures", None)


def run(config: Config) -> None:
    out = writable_folder(config.out, *FILES) if config.out else None
    path = as_path(config.plan)
    path = path / PLAN if path.is_dir() else path
    saved = load_plan(path)
    config = _completed(config, saved, path)
    cost_model = build(config.cost_model, "cost_model", _partial_=True) if config.cost_model else None
    cluster, graph = config.load_cluster(), config.load_graph()
    with located(path):
        plan = rescore(saved, graph, cluster, cost_model or saved.cost_model)
    change = f" ({plan.step_time / saved.step_time - 1:+.1%} now)" if saved.step_time else ""
    origin = f"{saved.cost_model} model, on {saved.cluster_name or 'its own cluster'}"
    if out:
        save_and_show(plan, graph, cluster, config, out, report=False)
    else:
        print(f"{plan}\n")
    print(f"The file that was read says {format_seconds(saved.step_time)}{change}: {origin}.")


def rescore(saved: Plan, graph: Graph, cluster: Cluster, cost_model: str | CostModelFactory) -> Plan:
    if saved.replica_devices:
        check_stream_model(build_cost_model(cost_model, graph, cluster))
        return _with_history(rescore_replicas(saved, graph, cluster), saved, cluster)
    if (last := int(saved.devices.max())) >= cluster.num_devices:
        raise LaplacerError(
            f"the plan uses device {last}, and {cluster.name} has only {cluster.num_devices}. "
            "Choose a larger cluster, or place the graph again."
        )
    assignment, order = saved.resolve(graph)
    model = build_cost_model(cost_model, graph.split_batch(saved.microbatches), cluster)
    try:
        plan = model.plan(assignment, order)
    except NoFitError as error:
        seconds = format_seconds(model.step_times(assignment[None], order)[0])
        raise NoFitError(f"{error} Memory aside, a step would take {seconds} (simulated).") from None
    return _with_history(plan, saved, cluster)


def _with_history(plan: Plan, saved: Plan, cluster: Cluster) -> Plan:
    kept = ("placer", "seed", "search_seconds", "evaluations", "interrupted", "versions")
    modules = saved.modules and replace(saved.modules, hosts=cluster.host_of.tolist())
    return replace(plan, modules=modules, **{name: getattr(saved, name) for name in kept})


def _completed(config: Config, plan: Plan, path: Path) -> Config:
    earlier: Any = {}
    if path.name == PLAN and (beside := path.with_name(CONFIG_FILE)).is_file():
        earlier = read_yaml(beside)
    if not (isinstance(earlier, dict) and isinstance(earlier.get("graph"), str)):
        earlier = {"graph": plan.graph_name, "cluster": plan.cluster_name or None}
    if path.name == PLAN and not config.graph and (copy := path.with_name(GRAPH)).is_file():
        # The source may have moved or changed, or be slow to trace. The copy has its options applied.
        workload = earlier["graph"] if is_json(Path(earlier["graph"])) else None  # it holds a cluster too
        earlier |= dict.fromkeys(config.graph_options())
        earlier |= {"graph": str(copy), "cluster": earlier.get("cluster") or workload}
    names = [entry.name for entry in fields(ProblemKeys)] + ["cost_model"]
    if config.cluster:
        names.remove("gpu")  # it belongs to the earlier cluster
    config = replace(config, **{n: earlier.get(n) for n in names if getattr(config, n) in (None, "")})
    if not config.graph:
        raise LaplacerError(f"{path} does not name its graph. Add graph=...")
    return config
