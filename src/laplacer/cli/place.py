"""Find a plan for a graph on a cluster, and write plan.json, the graph and a report to OUT.

  laplacer place graph=inception_v3 cluster=4xV100-pcie budget.seconds=20 out=out/inception

A placer's settings are keys too, such as placer.refine=false. Ctrl-C or SIGTERM keeps the best plan so far.
With --multirun, finished jobs are skipped, and OUT gets a results.csv for `laplacer tables`.
"""

from dataclasses import asdict, dataclass
from typing import Any

from laplacer.cli.command import Command
from laplacer.cli.plan_folder import PAGE, TRACE, add_report, plan_folder, save_and_show
from laplacer.cli.progress import watching
from laplacer.cli.schema import BudgetKeys, ProblemKeys, group, key
from laplacer.cli.targets import build
from laplacer.placers import Budget, place
from laplacer.problem import Plan


@dataclass
class Config(ProblemKeys):
    placer: Any = group("the method; `laplacer list` shows them all", "lpca_gat")
    cost_model: Any = group("what a step time means", "stream")
    budget: BudgetKeys = key("when the search ends", BudgetKeys)
    strategy: Any = group(
        "auto plans a large model by its parallelism; strategy.tensor=2 fixes a field", None
    )
    microbatches: Any = key("parts that the batch is pipelined in: a number, or auto; unset is 1", None)
    replicas: Any = key("data-parallel copies: a number, or auto, which also chooses unset microbatches", 1)
    granularity: str = key("op, or module for a plan that can be exported to other libraries", "op")
    processes: str | None = key("one, or per_device as under torchrun; unset is one where that can be", None)
    warm_start: str | None = key("a folder of earlier results; the search starts from the nearest", None)
    report: bool = key(f"false leaves out {PAGE} and {TRACE}", True)
    seed: int = key("of the search's random numbers", 0)
    out: str = key("the folder for plan.json and the report", "out")


class Job:
    """One run of `place`. Making it checks the keys and the folder, and loads the problem."""

    plan: Plan  # once there is one

    def __init__(self, config: Config) -> None:
        self.config, self.out = config, plan_folder(config, config.report)
        self._budget = Budget(**asdict(config.budget))
        self._placer = build(config.placer, "placer")
        self._cost_model = build(config.cost_model, "cost_model", _partial_=True)
        # A user's config file may also say `strategy: auto`, or list the fields alone.
        names_class = isinstance(config.strategy, dict) and "_target_" in config.strategy
        self._strategy = build(config.strategy, "strategy") if names_class else config.strategy
        self.cluster, self.graph = config.load_cluster(), config.load_graph()

    def search(self) -> Plan:
        """Find a plan, and save it."""
        config, plan = self.config, None
        try:
            with watching(self._budget):
                plan = place(
                    self.graph,
                    self.cluster,
                    self._placer,
                    self._budget,
                    config.seed,
                    cost_model=self._cost_model,
                    microbatches=config.microbatches,
                    replicas=config.replicas,
                    granularity=config.granularity,
                    warm_start=config.warm_start,
                    processes=config.processes,
                    strategy=self._strategy,
                )
        finally:  # closing the progress bar may meet a signal, or a terminal that has hung up
            if plan is not None:
                self.save(plan)
        return plan

    def save(self, plan: Plan) -> None:
        self.plan = plan
        save_and_show(plan, self.graph, self.cluster, self.config, self.out)

    def report(self) -> None:
        if self.config.report:
            add_report(self.plan, self.graph, self.cluster, self.out)


def launch(command: Command) -> None:
    if command.multirun and (folder := command.sweep_folder()):
        from laplacer.cli.sweep import sweep  # a single run needs none of the experiments' code

        sweep(command, folder)
    else:
        command.start()


def run(config: Config) -> None:
    job = Job(config)
    with job.out:
        plan = job.search()
        job.report()
    if plan.interrupted:
        raise KeyboardInterrupt  # so that a sweep or a script stops too
