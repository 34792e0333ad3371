"""All that is decided about a step apart from devices and order."""

from dataclasses import dataclass

from laplacer.problem import Cluster
from laplacer.problem.arrays import Ints, ints
from laplacer.problem.plan_data import PlanData

GRANULARITIES = ("op", "module")


@dataclass(frozen=True, eq=False)
class Choices:
    granularity: str = "op"
    microbatches: int = 1
    # A row of devices for each replica. A column is a device set: its devices run the same ops.
    replica_devices: Ints | None = None
    processes: str | None = None  # see `Cluster.with_processes`; None leaves it to the cluster

    @classmethod
    def of(cls, plan: PlanData, cluster: Cluster) -> "Choices":
        """The choices behind a plan. Granularity is left out, since it only limits where a placer may cut."""
        grid = ints(plan.replica_devices) if plan.replica_devices else None
        return cls("op", plan.microbatches, grid, None if cluster.host_of.any() else plan.processes)

    @property
    def replicas(self) -> int:
        return 1 if self.replica_devices is None else len(self.replica_devices)
