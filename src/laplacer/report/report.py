"""`Report`: every view of one plan."""

from typing import TYPE_CHECKING

from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.files import PathLike, write_atomic
from laplacer.report import plots
from laplacer.report.bottleneck import bottleneck
from laplacer.report.page import page
from laplacer.report.perfetto import trace
from laplacer.report.step import replay_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report:
    """A plan's step, simulated under the stream model. Plots draw on `ax`, or else on a new figure."""

    def __init__(self, plan: Plan, graph: Graph, cluster: Cluster) -> None:
        self._step = replay_step(plan, graph, cluster)

    @property
    def bottleneck(self) -> str:
        """One sentence on what bounds the step."""
        return bottleneck(self._step)

    def save_html(self, path: PathLike) -> None:
        """One page that needs no other file and no network."""
        write_atomic(path, page(self._step))

    def save_trace(self, path: PathLike) -> None:
        """A trace in Chrome's JSON format, for ui.perfetto.dev."""
        write_atomic(path, trace(self._step))

    def plot_timeline(self, ax: "Axes | None" = None) -> "Axes":
        return plots.timeline(self._step, ax)

    def plot_memory(self, ax: "Axes | None" = None) -> "Axes":
        return plots.memory(self._step, ax)

    def plot_search(self, ax: "Axes | None" = None) -> "Axes":
        return plots.search(self._step.plan, ax)
