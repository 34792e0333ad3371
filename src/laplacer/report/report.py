"""`Report`: every view of one plan."""

from typing import TYPE_CHECKING

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.files import PathLike, write_atomic
from laplacer.problem.plan_cluster import check_made_for
from laplacer.report import plots
from laplacer.report.bottleneck import bottleneck
from laplacer.report.outline import as_drawn
from laplacer.report.page import page
from laplacer.report.perfetto import trace
from laplacer.report.placed_step import replay_ops
from laplacer.report.step import Step
from laplacer.report.strategy_step import replay_strategy

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report:
    """A plan's step, simulated under the stream model. Plots draw on `ax`, or else on a new figure."""

    def __init__(self, plan: Plan, graph: Graph, cluster: Cluster) -> None:
        self._step = _replay(plan, graph, cluster)
        self._drawn = as_drawn(self._step)

    @property
    def bottleneck(self) -> str:
        """One sentence on what bounds the step."""
        return bottleneck(self._step)

    def save_html(self, path: PathLike) -> None:
        """One page that needs no other file and no network."""
        write_atomic(path, page(self._step, self._drawn))

    def save_trace(self, path: PathLike) -> None:
        """A trace in Chrome's JSON format, for ui.perfetto.dev."""
        write_atomic(path, trace(self._drawn))

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        return plots.timeline(self._drawn, ax)

    def plot_memory(self, ax: "Axes | None" = None) -> "Axes":
        return plots.memory(self._drawn, ax)

    def plot_search(self, ax: "Axes | None" = None) -> "Axes":
        return plots.search(self._step.plan, ax)


def _replay(plan: Plan, graph: Graph, cluster: Cluster) -> Step:
    if not (isinstance(plan, Plan) and isinstance(graph, Graph) and isinstance(cluster, Cluster)):
        given = ", ".join(type(value).__name__ for value in (plan, graph, cluster))
        raise LaplacerError(f"a report takes a Plan, a Graph and a Cluster, in that order, not {given}.")
    if not check_made_for(plan, cluster):
        raise LaplacerError(
            f"the plan is for another cluster ({plan.cluster_name or 'unnamed'}) than this "
            f"{cluster.name}. Give that one, or score the plan on this one first with `laplacer evaluate`."
        )
    return (replay_strategy if plan.strategy else replay_ops)(plan, graph, cluster)
