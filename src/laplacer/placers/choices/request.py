"""Which choices the user has fixed, and which are left to the search."""

from numbers import Integral
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError, suggest
from laplacer.lowering.batch import check_parts, check_replicas
from laplacer.lowering.choices import GRANULARITIES, Choices
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Ints
from laplacer.problem.batch_facts import splits_exactly
from laplacer.problem.microbatches import check_microbatches


class Request(NamedTuple):
    """`None` leaves a count open."""

    granularity: str
    microbatches: int | None
    replicas: int | None
    processes: str | None

    def choices(self, microbatches: int = 1, replica_devices: Ints | None = None) -> Choices:
        return Choices(self.granularity, microbatches, replica_devices, self.processes)

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to choose. A given count of replicas still leaves their devices."""
        return self.replicas == 1 and self.microbatches is not None


def request_of(
    graph: Graph, cluster: Cluster, granularity: Any, microbatches: Any, replicas: Any, processes: Any
) -> Request:
    """From the arguments of `place`. An open count becomes 1 where a split would change the result."""
    if (name := str(granularity).casefold()) not in GRANULARITIES:
        raise LaplacerError(f"granularity = {granularity!r} is not known. {suggest(name, GRANULARITIES)}")
    if microbatches is None:
        microbatches = "auto" if _is_auto(replicas) and graph.microbatches == 1 else graph.microbatches
    given = (int(count) if isinstance(count, Integral) else 1 for count in (microbatches, replicas))
    check_parts(graph, *given)
    open_count = None if splits_exactly(graph.info) else 1
    split = open_count if _is_auto(microbatches) else check_microbatches(graph.whole, microbatches)
    copies = open_count if _is_auto(replicas) else check_replicas(graph, cluster, replicas, split or 1)
    if processes is not None:
        processes = cluster.with_processes(processes).processes
    if processes == "one" and copies != 1:
        raise LaplacerError("replicas need a process for each device. Leave out processes=one, or replicas.")
    return Request(name, split, copies, processes)


def _is_auto(count: object) -> bool:
    return isinstance(count, str) and count.casefold() == "auto"
