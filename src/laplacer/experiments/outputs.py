"""Writing an experiment's tables and plots into a folder."""

import io
from collections.abc import Sequence
from pathlib import Path

from laplacer.experiments.markup import Table, markdown_text, to_latex, to_markdown
from laplacer.experiments.results import Row
from laplacer.experiments.tables import make_tables
from laplacer.problem.files import write_atomic

TABLE_FILES = ("tables.md", "tables.tex")
REPORT_FILES = (*TABLE_FILES, "convergence.png", "quality.png", "scaling.png")


def write_report(rows: Sequence[Row], folder: Path) -> list[Table]:
    """Write those of `REPORT_FILES` that the rows give something for, and return the tables."""
    import matplotlib  # slow to import, and workers never need it

    from laplacer.experiments.plots import make_plots

    tables = make_tables(rows)
    with matplotlib.rc_context({"axes.formatter.min_exponent": 9}):
        plots = make_plots(rows)
        for name, figure in plots.items():
            figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
            write_atomic(folder / f"{name}.png", picture.getvalue())
    write_tables(folder, rows[0].experiment, _setting(rows), tables, list(plots))
    return tables


def write_tables(
    folder: Path, name: str, about: str, tables: Sequence[Table], plots: Sequence[str] = ()
) -> None:
    parts = [f"# Experiment {markdown_text(name)}".strip(), markdown_text(about)]
    parts += [*map(to_markdown, tables), *(f"![{plot}]({plot}.png)" for plot in plots)]
    write_atomic(folder / "tables.md", "\n\n".join(parts) + "\n")
    needs = r"% Needs \usepackage{booktabs,graphicx}"
    write_atomic(folder / "tables.tex", "\n\n".join([needs, *map(to_latex, tables)]) + "\n")


def _setting(rows: Sequence[Row]) -> str:
    def each(column: str) -> str:
        return " and ".join(map(str, dict.fromkeys(filter(None, (getattr(row, column) for row in rows)))))

    facts = {"Threads per run": each("threads"), "Machine": each("machine"), "Software": each("versions")}
    counts = f"{len(rows)} runs over {len({row.seed for row in rows})} seeds. Step times are simulated."
    return " ".join([counts, *(f"{name}: {fact}." for name, fact in facts.items() if fact)])
