"""Telling laplacer's files by their content, where no manifest lists them.

Version 0.1 wrote no manifest, and a folder can be copied without it. Hydra writes multirun.yaml itself.
"""

import gzip
import re
import zlib
from hashlib import sha256
from pathlib import Path

_HEAD_BYTES = 2**20

# Each pattern must match at the start of the file. Its fixed words are ones that no other program writes.
_POLICY = rb'.{8}\{.*"laplacer":"\{\\"format\\": \\"laplacer-policy\\"'
_PLOT = rb"\x89PNG.{,99}Software\0Matplotlib.{,99}pHYs\0\0\x10\xeb"  # at 110 dots per inch
_PLOTS = {".png": _PLOT, ".pdf": rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n"}  # as Matplotlib starts one
_PLOT_NAME = re.compile(r"(convergence|quality|scaling)(-[-a-z0-9]+)?\.(png|pdf)")
_STARTS = {
    "plan.json": rb'\{\n "format": "laplacer-plan",\n',
    "graph.json.gz": rb'\{"format":"laplacer-graph",',
    "report.html": rb'<!doctype html>\n.*\n<p id="bottleneck">.*\n<canvas id="timeline" ',
    "trace.json": rb'\{"traceEvents":\[\{"ph":"M",[^{]*\{"name":"devices \(simulated\)"',
    "config.yaml": (
        rb"(?!.*^#)(graph: .*^batch_size: .*^sequence_length: .*^gpu: .*^cost_model:.*^out: "
        rb"|experiment:.*^out: .*^redo: .*^workers: .*^shard: )"
    ),
    "multirun.yaml": rb"hydra:\n.*^    config_name: laplacer$",
    "results.csv": (
        rb"graph,cluster,placer,seed,step_time,search_seconds,evaluations,fits,budget,[^\n]*,settings,curve\n"
        rb"|method,overhead_seconds,mapping,ranks,nbytes,radix,segment_bytes,simulated_seconds,gain"
        rb"(,command,source)?\n"
    ),
    "environment.json": rb'\{\n "machine": "[^\n]*",\n "versions": "Python [^\n]*, laplacer [^\n]*"\n\}\Z',
    "tables.md": (
        rb"# Experiment[^\n]*\n\n\d+ runs over \d+ seeds?\. Step times are simulated\."
        rb"|# Experiment reduce\n\n([^\n]*\n\n){1,2}## Simulated gain over the binomial"
    ),
    "tables.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\n.*\\resizebox\{\\ifdim.*\\end\{table\}\n\Z",
    "checkpoint.safetensors": _POLICY,
    "policy.safetensors": _POLICY,
    "validation.csv": rb"step,simulated_cost_over_heft\n",
    "curves.csv": rb"stage,step,reward,loss,entropy,learning_rate,validation\n",
    "link.yaml": rb"link: \{bandwidth: \S+ GB/s, latency: \S+ us\}\n\Z",
}
# A user's own file can look like these, from `graph.save` or `--cfg job`, say. A verb leaves none alone.
_COMPANIONS = {
    "graph.json.gz": ("plan.json", "config.yaml", "link.yaml"),
    "config.yaml": ("plan.json", "report.html", "results.csv", "environment.json", "tables.md"),
    "link.yaml": ("graph.json.gz",),
}


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():
            return b""
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except (OSError, EOFError, zlib.error):
        return b""


def _starts_right(path: Path) -> bool:
    return path.name in _STARTS and bool(re.match(_STARTS[path.name], _head(path), re.DOTALL | re.MULTILINE))


def _is_sealed(path: Path) -> bool:
    """A table's first line holds its file's name and the checksum of the rest, so a user's copy fails."""
    first, _, rest = _head(path).partition(b"\n")
    return (
        first.decode(errors="replace")
        == f"% laplacer wrote {path.name}, checksum {sha256(rest).hexdigest()[:16]}"
    )


def has_signature(path: Path) -> bool:
    if path.name.startswith(".laplacer-"):
        return True
    if path.name.startswith("table-"):
        return _is_sealed(path)
    if _PLOT_NAME.fullmatch(path.name):
        tables = path.with_name("tables.md")
        is_plot = bool(re.match(_PLOTS[path.suffix], _head(path), re.DOTALL))
        return is_plot and _starts_right(tables) and f"]({path.name})".encode() in _head(tables)
    if not _starts_right(path):
        return False
    companions = _COMPANIONS.get(path.name)
    return not companions or any(_starts_right(path.with_name(name)) for name in companions)
