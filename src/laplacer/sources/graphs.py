"""Finding a graph by its name, path or address."""

from pathlib import Path

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph
from laplacer.problem.files import PathLike, located, read_json, read_text
from laplacer.problem.graph_file import graph_from_dict
from laplacer.sources.options import Options, adapt
from laplacer.sources.pipedream import parse_pipedream

BUNDLED = Path(__file__).parent / "bundled"


def bundled_graphs() -> list[str]:
    """The names of the graphs that ship with laplacer."""
    return sorted(path.name.removesuffix(".json.gz") for path in BUNDLED.glob("*.json.gz"))


def load_graph(
    source: PathLike,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    dtype: str | None = None,
    optimizer: str | None = None,
    training: bool | None = None,
) -> Graph:
    """A bundled name, a graph file, a PipeDream profile, `hf:<model id>` or `<module>:<factory>`.

    An option left at `None` is the source's own choice. One that it cannot honour is refused.
    """
    options = Options(batch_size, sequence_length, dtype, optimizer, training)
    path = Path(source).expanduser()
    if path.suffix or path.exists():
        return _read_file(path, options)
    raise LaplacerError(
        f"graph {str(source)!r} is no bundled graph and no file. {suggest(path.name, bundled_graphs())}"
    )


def _read_file(path: Path, options: Options) -> Graph:
    if path.name.casefold().endswith((".json", ".json.gz")):
        data = read_json(path)
        with located(path):
            return adapt(graph_from_dict(data), options)
    text = read_text(path)
    with located(path):
        name = path.resolve().parent.name if path.stem == "graph" else path.stem
        return parse_pipedream(text, name, options)
