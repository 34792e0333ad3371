"""Writing an experiment's tables and plots into a folder."""

import hashlib
import io
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from laplacer.experiments.entries import listed, sentences
from laplacer.experiments.markup import (
    LATEX_PACKAGES,
    Table,
    latex_comment,
    markdown_code,
    markdown_text,
    to_latex,
    to_markdown,
)
from laplacer.experiments.origin import Origin
from laplacer.experiments.results import Row
from laplacer.experiments.slugs import distinct_slugs, slug
from laplacer.experiments.tables import make_tables
from laplacer.problem.files import write_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A name with a * stands for files that are named after the experiment's budgets.
TABLE_FILES = ("tables.md", "tables.tex", "table-*.tex")
_PLOTS = ("convergence", "quality", "scaling", "convergence-*", "quality-*", "scaling-*")
REPORT_FILES = (*TABLE_FILES, *(f"{plot}.{kind}" for plot in _PLOTS for kind in ("png", "pdf")))


def write_report(rows: Sequence[Row], folder: Path) -> list[Table]:
    """Write those of `REPORT_FILES` that the rows give something for, and return the tables."""
    import matplotlib  # slow to import, and workers never need it

    from laplacer.experiments.plots import make_plots

    tables = make_tables(rows)
    with matplotlib.rc_context({"axes.formatter.min_exponent": 9}):
        plots = make_plots(rows)
        for name, figure in plots.items():
            write_figure(figure, folder, name)
    experiments = " and ".join(dict.fromkeys(row.experiment for row in rows if row.experiment))
    write_tables(folder, experiments, _setting(rows), tables, list(plots), _origin(rows))
    return tables


def write_figure(figure: "Figure", folder: Path, name: str) -> None:
    """As PNG and as PDF. The PDF has no date, and has TrueType fonts, since journals refuse Type 3."""
    import matplotlib

    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    write_atomic(folder / f"{name}.png", picture.getvalue())
    figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(picture := io.BytesIO(), format="pdf", dpi=200, metadata={"CreationDate": None})
    write_atomic(folder / f"{name}.pdf", picture.getvalue())


def write_tables(
    folder: Path,
    name: str,
    about: str,
    tables: Sequence[Table],
    plots: Sequence[str] = (),
    origin: Origin | None = None,
) -> None:
    origin = origin or Origin()
    parts = [f"# Experiment {markdown_text(name)}".strip(), markdown_text(about)]
    parts += filter(None, [sentences(_remake(origin, markdown_code), markdown_text(origin.source))])
    parts += [*map(to_markdown, tables), *(f"![{one}]({one}.png)\n[PDF]({one}.pdf)" for one in plots)]
    write_atomic(folder / "tables.md", "\n\n".join(parts) + "\n")

    remarks = filter(None, (_remake(origin, "`{}`".format), origin.source))
    opening, bodies = "\n".join([LATEX_PACKAGES, *map(latex_comment, remarks)]), []
    for table, own in zip(tables, distinct_slugs([one.name or one.title for one in tables]), strict=True):
        bodies.append(to_latex(table, "tab:" + "-".join(filter(None, (slug(name), own)))))
        file, text = f"table-{own}.tex", f"{opening}\n{bodies[-1]}\n"
        write_atomic(folder / file, _checksum_line(file, text.encode()) + text.encode())
    write_atomic(folder / "tables.tex", "\n\n".join([opening, *bodies]) + "\n")


def _checksum_line(file: str, content: bytes) -> bytes:
    """The first line of a table's file. By it, cli/signatures.py tells the file from a copy or an edit."""
    return f"% laplacer wrote {file}, checksum {hashlib.sha256(content).hexdigest()[:16]}\n".encode()


def _remake(origin: Origin, as_code: Callable[[str], str]) -> str:
    if not origin.commands:
        return ""
    several = ", and merge their folders with " + as_code("laplacer tables")
    return f"To remake, run {listed(map(as_code, origin.commands))}{several * (len(origin.commands) > 1)}."


def _origin(rows: Sequence[Row]) -> Origin:
    finished = [row for row in rows if not row.error]
    commands = tuple(dict.fromkeys(row.command for row in rows if row.command))
    # Without a commit, the version is all that is known of the source.
    sources = Counter(
        sentences(_version(row), row.commit and f"at commit {row.commit}") or "an unknown source"
        for row in finished
    )
    machines = {row.machine for row in finished if row.machine}
    if len(sources) > 1:
        counts = (f"{count} from {source}" for source, count in sources.items())
        source = f"These runs do not come from one commit: {listed(counts)}."
    else:
        source = (
            f"Source: {next(iter(sources))}." if any(row.commit or _version(row) for row in finished) else ""
        )
    return Origin(
        commands,
        sentences(
            commands and any(not row.command for row in rows) and "Some runs do not record their command.",
            source,
            len(machines) > 1
            and f"They ran on {len(machines)} different machines, so equal seconds are not equal work.",
        ),
    )


def _version(row: Row) -> str:
    return next((one for one in row.versions.split(", ") if one.startswith("laplacer ")), "")


def _setting(rows: Sequence[Row]) -> str:
    def each(column: str) -> str:
        return " and ".join(map(str, dict.fromkeys(filter(None, (getattr(row, column) for row in rows)))))

    facts = {"Threads per run": each("threads"), "Machine": each("machine"), "Software": each("versions")}
    facts = {"Problems": str(len({row.case for row in rows}))} | facts
    seeds = len({row.seed for row in rows})
    counts = f"{len(rows)} runs over {seeds} seed{'s' * (seeds > 1)}. Step times are simulated."
    return " ".join([counts, *(f"{name}: {fact}." for name, fact in facts.items() if fact)])
