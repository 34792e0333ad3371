"""The graph file: JSON with one list per column."""

from typing import Annotated, Any

from pydantic import Field

from laplacer.problem.files import (
    PathLike,
    Record,
    check_version,
    located,
    read_json,
    to_json,
    validate,
    write_atomic,
)
from laplacer.problem.graph import MAX_OPS, Graph
from laplacer.problem.units import Amount

FORMAT, VERSION = "laplacer-graph", 1
_Index = Annotated[int, Field(ge=0, lt=2**31)]


class _GraphFile(Record):
    name: str = "graph"
    batch_size: Annotated[int, Field(ge=1)] | None = None
    info: dict[str, Any] = Field({})
    pinned: dict[str, _Index] = Field({})
    barred: dict[str, tuple[_Index, ...]] = Field({})
    op_names: tuple[str, ...] = Field(max_length=MAX_OPS)
    op_types: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    group_of: tuple[_Index, ...] = ()
    backward: tuple[bool, ...] = ()
    half: tuple[bool, ...] = ()
    seconds: tuple[Amount | None, ...] = ()
    kind_seconds: dict[str, tuple[Amount | None, ...]] = Field({})
    flops: tuple[Amount, ...] = ()
    bytes_moved: tuple[Amount, ...] = ()
    state_bytes: tuple[Amount, ...] = ()
    weight_bytes: tuple[Amount, ...] = ()
    gradient_bytes: tuple[Amount, ...] = ()
    tensor_producer: tuple[_Index, ...] = ()
    tensor_bytes: tuple[Amount, ...] = ()
    read_tensor: tuple[_Index, ...] = ()
    read_op: tuple[_Index, ...] = ()


def graph_from_dict(data: Any) -> Graph:
    """The graph in a graph file's parsed content."""
    return Graph(**dict(validate(_GraphFile, check_version(data, FORMAT, VERSION))))


def read_graph(path: PathLike) -> Graph:
    data = read_json(path)
    with located(path):
        return graph_from_dict(data)


def write_graph(graph: Graph, path: PathLike) -> None:
    content = {"format": FORMAT, "version": VERSION} | {
        key: getattr(graph, key) for key in _GraphFile.model_fields
    }
    write_atomic(path, to_json(content, separators=(",", ":")))
