"""One table, shown in the terminal, in Markdown and in LaTeX. Names stay text in all three."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from laplacer.errors import escape_controls

LATEX_PACKAGES = r"% Needs \usepackage{booktabs,graphicx}"  # opens each file of tables
_LATEX = {symbol: f"\\{symbol}" for symbol in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "†": r"$\dagger$",
}
# Labels often hold these, and pdfLaTeX has them only in formulas.
_GREEK = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma "
    "ΦPhi ΨPsi ΩOmega"
)
_LATEX |= {entry[0]: rf"$\{entry[1:]}$" for entry in _GREEK.split()}


class Best(str):
    """An entry to be set in bold."""


@dataclass
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    name: str = ""  # its file and its label are named after this, or else after the title

    def transposed(self, corner: str) -> "Table":
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        return Table(self.title, self.note, [corner, *header[1:]], rows, self.name)


def _one_line(text: str) -> str:
    return escape_controls(re.sub(r"[\t\n\r]+", " ", text))


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", _one_line(text))
    return f"**{escaped}**" if isinstance(text, Best) else escaped


def markdown_code(text: str) -> str:
    """Fenced with more backticks than it holds in a row."""
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def latex_comment(text: str) -> str:
    return f"% {_one_line(text)}"


def latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(symbol, symbol) for symbol in _one_line(text))
    return rf"\textbf{{{escaped}}}" if isinstance(text, Best) else escaped


def to_markdown(table: Table) -> str:
    header, *rows = (
        "| " + " | ".join(map(markdown_text, line)) + " |" for line in (table.header, *table.rows)
    )
    rule = "| --- |" + " ---: |" * (len(table.header) - 1)
    return "\n".join(
        [f"## {markdown_text(table.title)}", "", header, rule, *rows, "", markdown_text(table.note)]
    )


def to_latex(table: Table, label: str = "") -> str:
    header, *rows = (
        "    " + " & ".join(map(latex_text, line)) + r" \\" for line in (table.header, *table.rows)
    )
    return "\n".join(
        [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{latex_text(table.title)}. {latex_text(table.note)}}}",
            *[rf"  \label{{{label}}}"] * bool(label),
            r"  \smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"    \toprule",
            header,
            r"    \midrule",
            *rows,
            r"    \bottomrule",
            r"  \end{tabular}}",
            r"\end{table}",
        ]
    )


def print_tables(tables: Sequence[Table]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 250
    for table in tables:
        shown = rich_table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column, name in enumerate(table.header):
            shown.add_column(Text(_one_line(name)), justify="right" if column else "left", overflow="fold")
        for line in table.rows:
            shown.add_row(
                *(Text(_one_line(entry), "bold" if isinstance(entry, Best) else "") for entry in line)
            )
        console.print(
            Text(_one_line(table.title), "bold"), shown, Text(_one_line(table.note) + "\n", "dim"), sep="\n"
        )
