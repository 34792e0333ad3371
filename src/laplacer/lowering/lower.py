"""The lowering: each choice rewrites the graph or the cluster that a placer sees."""

from dataclasses import dataclass, replace

from laplacer.errors import LaplacerError
from laplacer.lowering.batch import check_replicas
from laplacer.lowering.choices import Choices
from laplacer.lowering.collectives import reserved_bytes
from laplacer.lowering.modules import by_modules
from laplacer.lowering.replicas import device_set_cluster, device_set_rules
from laplacer.lowering.tasks import Tasks
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.microbatches import replica_share
from laplacer.problem.plan_data import ModuleLayout
from laplacer.problem.replication import USUAL_REDUCTION, Reduction


@dataclass(frozen=True, eq=False)
class Lowered:
    """A plain placement problem. Once it has devices and an order, `tasks` adds copies and collectives."""

    graph: Graph  # one replica's compute tasks: every op once for each micro-batch
    cluster: Cluster  # a device for each device set
    replica_devices: Ints | None
    modules: ModuleLayout | None

    @property
    def keeps_order(self) -> bool:
        """Whether the model will run its own code, and so in its own order."""
        return self.modules is not None and self.graph.microbatches == 1 and self.replica_devices is None

    def tasks(self, assignment: Ints, order: Ints, reduction: Reduction | None = None) -> Tasks:
        device = ints(assignment)[self.graph.group_of]
        if self.replica_devices is None:
            return Tasks(self.graph, ints(order), device)
        return Tasks(self.graph, ints(order), device, self.replica_devices, reduction or USUAL_REDUCTION)


def lower(graph: Graph, cluster: Cluster, choices: Choices, device_seconds: Floats | None = None) -> Lowered:
    """Apply the choices. With replicas, `device_seconds` must give the whole graph's time on each device."""
    graph, modules, grid = graph.whole, None, choices.replica_devices
    if choices.granularity == "module":
        graph, modules = by_modules(graph)
        modules = replace(modules, hosts=cluster.host_of.tolist())
    if grid is not None:
        assert device_seconds is not None
        check_devices_exist(int(grid.max()), cluster)
        check_replicas(graph, cluster, len(grid), choices.microbatches)
        memory = cluster.memory[grid].min(axis=0) - reserved_bytes(graph, grid.shape[1])
        cluster = device_set_cluster(cluster, grid, device_seconds, memory.clip(1.0))
        graph = replace(replica_share(graph, len(grid)), **device_set_rules(graph, grid))
    if processes := "per_device" if grid is not None else choices.processes:
        cluster = cluster.with_processes(processes)
    return Lowered(graph.split_batch(choices.microbatches), cluster, grid, modules)


def check_devices_exist(last: int, cluster: Cluster) -> None:
    if last >= cluster.num_devices:
        raise LaplacerError(
            f"the plan uses device {last}, and {cluster.name} has only {cluster.num_devices}. "
            "Choose a larger cluster, or place the graph again."
        )
