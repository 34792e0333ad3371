"""Find a plan for a graph on a cluster, and write plan.json, the graph and a report to OUT.

  laplacer place graph=inception_v3 cluster=4xV100-pcie budget.seconds=20 out=out/inception

A placer's settings are keys too, such as placer.refine=false. Ctrl-C keeps the best plan so far.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from laplacer.cli.folders import CONFIG_FILE, save_config, writable_folder
from laplacer.cli.progress import watching
from laplacer.cli.schema import BudgetKeys, ProblemKeys, group, key
from laplacer.cli.targets import build
from laplacer.placers import Budget, place
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.files import as_path
from laplacer.report import Report
from laplacer.report.step import MAX_OPS

_PAGE, _TRACE, _GRAPH = "report.html", "trace.json", "graph.json.gz"


@dataclass
class Config(ProblemKeys):
    placer: Any = group("the method; `laplacer list` shows them all", "lpca_gat")
    cost_model: Any = group("what a step time means", "stream")
    budget: BudgetKeys = key("when the search ends", BudgetKeys)
    microbatches: Any = key("parts that the batch is pipelined in: a number, or auto; unset is 1", None)
    replicas: Any = key("data-parallel copies: a number, or auto, which also chooses unset microbatches", 1)
    granularity: str = key("op, or module for a plan that can be exported to other libraries", "op")
    warm_start: str | None = key("a folder of earlier results; the search starts from the nearest", None)
    report: bool = key(f"false leaves out {_PAGE} and {_TRACE}", True)
    seed: int = key("of the search's random numbers", 0)
    out: str = key("the folder for plan.json and the report", "out")


def run(config: Config) -> None:
    out = writable_folder(config.out, "plan.json", CONFIG_FILE, _PAGE, _TRACE, _GRAPH)
    budget = Budget(**asdict(config.budget))
    placer = build(config.placer, "placer")
    cost_model = build(config.cost_model, "cost_model", _partial_=True)
    cluster, graph = config.load_cluster(), config.load_graph()
    with watching(budget):
        plan = place(
            graph,
            cluster,
            placer,
            budget,
            config.seed,
            cost_model=cost_model,
            microbatches=config.microbatches,
            replicas=config.replicas,
            granularity=config.granularity,
            warm_start=config.warm_start,
        )
    plan.save(out / "plan.json")
    if as_path(config.graph).resolve() != (out / _GRAPH).resolve():  # never replace the input
        graph.save(out / _GRAPH)
    save_config(config, out, "graph", "cluster", "warm_start")
    print(f"{plan}\n\nWrote {out / 'plan.json'}")
    for name in (_PAGE, _TRACE):
        (out / name).unlink(missing_ok=True)  # an earlier plan's
    if config.report:
        _write_report(plan, graph, cluster, out)
    if plan.interrupted:
        raise KeyboardInterrupt  # so that a sweep or a script stops too


def _write_report(plan: Plan, graph: Graph, cluster: Cluster, out: Path) -> None:
    if len(plan.op_names) > MAX_OPS:
        print(f"No report was written: the plan is past a report's limit of {MAX_OPS:,} ops.")
        return
    report = Report(plan, graph, cluster)
    report.save_html(out / _PAGE)
    report.save_trace(out / _TRACE)
    print(f"Wrote {out / _PAGE}, and {out / _TRACE} for ui.perfetto.dev")
