"""Find a plan for a graph on a cluster, and write plan.json, the graph and a report to OUT.

  laplacer place graph=inception_v3 cluster=4xV100-pcie budget.seconds=20 out=out/inception

A placer's settings are keys too, such as placer.refine=false. Ctrl-C or SIGTERM keeps the best plan so far.
"""

from dataclasses import asdict, dataclass
from typing import Any

from laplacer.cli.plan_folder import PAGE, TRACE, add_report, plan_folder, save_and_show
from laplacer.cli.progress import watching
from laplacer.cli.schema import BudgetKeys, ProblemKeys, group, key
from laplacer.cli.targets import build
from laplacer.placers import Budget, place


@dataclass
class Config(ProblemKeys):
    placer: Any = group("the method; `laplacer list` shows them all", "lpca_gat")
    cost_model: Any = group("what a step time means", "stream")
    budget: BudgetKeys = key("when the search ends", BudgetKeys)
    microbatches: Any = key("parts that the batch is pipelined in: a number, or auto; unset is 1", None)
    replicas: Any = key("data-parallel copies: a number, or auto, which also chooses unset microbatches", 1)
    granularity: str = key("op, or module for a plan that can be exported to other libraries", "op")
    processes: str | None = key("one, or per_device as under torchrun; unset is one where that can be", None)
    warm_start: str | None = key("a folder of earlier results; the search starts from the nearest", None)
    report: bool = key(f"false leaves out {PAGE} and {TRACE}", True)
    seed: int = key("of the search's random numbers", 0)
    out: str = key("the folder for plan.json and the report", "out")


def run(config: Config) -> None:
    out = plan_folder(config, config.report)
    budget = Budget(**asdict(config.budget))
    placer = build(config.placer, "placer")
    cost_model = build(config.cost_model, "cost_model", _partial_=True)
    cluster, graph = config.load_cluster(), config.load_graph()
    plan = None
    with out:
        try:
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
                    processes=config.processes,
                )
        finally:  # closing the progress bar may meet a signal, or a terminal that has hung up
            if plan is not None:
                save_and_show(plan, graph, cluster, config, out)
        if config.report:
            add_report(plan, graph, cluster, out)
    if plan.interrupted:
        raise KeyboardInterrupt  # so that a sweep or a script stops too
