"""The files of experiment `fidelity`: every comparison, tables of the errors, and a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laplacer.experiments.csv_files import write_csv
from laplacer.experiments.entries import group_by
from laplacer.experiments.fidelity import FidelityExperiment, Results
from laplacer.experiments.markup import Table
from laplacer.experiments.origin import Origin
from laplacer.experiments.outputs import TABLE_FILES, write_figure, write_tables
from laplacer.experiments.sweep_tables import error_cells, sweep_tables
from laplacer.fidelity.data_files import TEST
from laplacer.fidelity.predictions import COLLECTIVE_TIME, KERNEL_TIME, PEAK_MEMORY, STEP_TIME, Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_FILE = "comparisons.csv"
FIDELITY_FILES = (_ROWS_FILE, "fidelity.png", "fidelity.pdf", *TABLE_FILES)
_TABLES = (  # each one's quantity, and what its rows are grouped by
    (STEP_TIME, ("family",)),
    (STEP_TIME, ("source", "gpu")),
    (PEAK_MEMORY, ("source", "gpu")),
    (KERNEL_TIME, ("family",)),
    (KERNEL_TIME, ("family", "gpu")),
    (COLLECTIVE_TIME, ("family",)),
)
_COLUMNS = ["unseen cases", "mean error", "median error", "median ratio", "fitted cases", "their mean error"]
_NOTE = (
    "An error is the absolute difference as a share of the measured value, and a ratio is predicted ÷ "
    "measured. Unseen cases are the test split. Fitted cases are the others, which the fit of times saw."
)


def write_fidelity_report(
    experiment: FidelityExperiment, results: Results, folder: Path, origin: Origin | None = None
) -> list[Table]:
    rows = [
        one._asdict() | {"measured": f"{one.measured:.6g}", "predicted": f"{one.predicted:.6g}"}
        for one in results.comparisons
    ]
    write_csv(folder / _ROWS_FILE, rows, Comparison._fields)
    write_figure(_plot(results.comparisons), folder, "fidelity")
    tables = [_table(results.comparisons, *layout) for layout in _TABLES] + sweep_tables(results.comparisons)
    skipped = [[reason, str(count)] for reason, count in results.skipped.items()]
    tables = [
        table for table in (*tables, Table("Steps left out", "", ["reason", "cases"], skipped)) if table.rows
    ]
    tables[0].note = tables[0].note or _NOTE
    sample = f" A share of {experiment.share:g} of the image models was traced." * (experiment.share < 1)
    write_tables(folder, "fidelity", experiment.about + sample, tables, ["fidelity"], origin)
    return tables


def _grouped(
    comparisons: Sequence[Comparison], keys: Sequence[str]
) -> dict[tuple[str, ...], list[Comparison]]:
    groups = group_by(comparisons, lambda one: tuple(getattr(one, key) for key in keys))
    return {labels: groups[labels] for labels in sorted(groups)}


def _table(comparisons: Sequence[Comparison], quantity: str, keys: Sequence[str]) -> Table:
    rows = []
    for labels, own in _grouped([one for one in comparisons if one.quantity == quantity], keys).items():
        unseen, fitted = [one for one in own if one.split == TEST], [one for one in own if one.split != TEST]
        rows.append([*labels, *error_cells(unseen), *error_cells(fitted)[:2]])
    names = [key.replace("gpu", "GPU") for key in keys]
    return Table(f"{quantity.capitalize()}, by {' and '.join(names)}", "", [*names, *_COLUMNS], rows)


def _plot(comparisons: Sequence[Comparison]) -> "Figure":
    """Predicted ÷ measured against measured. The fitted cases are faint."""
    from matplotlib.figure import Figure  # slow to import

    rows = (len(panels := _grouped(comparisons, ["quantity"])) + 1) // 2
    figure = Figure(figsize=(12, 4 * rows), layout="constrained")
    for place, ((quantity,), own) in enumerate(reversed(panels.items()), 1):
        axes = figure.add_subplot(rows, 2, place)
        unit = "bytes" if quantity.startswith(PEAK_MEMORY) else "seconds"
        for color, ((family,), cases) in enumerate(_grouped(own, ["family"]).items()):
            points = [one.measured for one in cases], [1 + one.error for one in cases]
            opacity: Any = [0.8 if one.split == TEST else 0.15 for one in cases]
            is_dense = len(own) > 3000  # as vectors, so many points make a PDF slow to open
            axes.scatter(
                *points,
                s=3 if is_dense else 12,
                c=f"C{color}",
                alpha=opacity,
                linewidths=0,
                rasterized=is_dense,
            )
            axes.scatter([], [], c=f"C{color}", label=family)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=quantity, xlabel=f"measured {unit}", ylabel="predicted ÷ measured")
        axes.set(xscale="log", yscale="log", ylim=(0.2, 5))
        axes.set_yticks(ticks := (0.25, 0.5, 0.8, 1, 1.25, 2, 4), list(map(str, ticks)))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small", frameon=False, loc="upper right")
    return figure
