"""The graph file: JSON with one list per column."""

from typing import Annotated, Any

from pydantic import Field

from laplacer.problem.files import Column, PathLike, Record, check_version, to_json, validate, write_atomic
from laplacer.problem.graph_data import GraphData
from laplacer.problem.units import Amount

FORMAT, VERSION = "laplacer-graph", 1
_Index = Annotated[int, Field(ge=0, lt=2**31)]


class _GraphFile(Record):
    name: str = "graph"
    batch_size: Annotated[int, Field(ge=1)] | None = None
    info: dict[str, Any] = Field({})
    pinned: dict[str, _Index] = Field({})
    barred: dict[str, Column[_Index]] = Field({})
    op_names: Column[str]
    op_types: Column[str] = Field([])
    modules: Column[str] = Field([])
    group_of: Column[_Index] = Field([])
    backward: Column[bool] = Field([])
    half: Column[bool] = Field([])
    seconds: Column[Amount | None] = Field([])
    kind_seconds: dict[str, Column[Amount | None]] = Field({})
    flops: Column[Amount] = Field([])
    bytes_moved: Column[Amount] = Field([])
    state_bytes: Column[Amount] = Field([])
    weight_bytes: Column[Amount] = Field([])
    gradient_bytes: Column[Amount] = Field([])
    tensor_producer: Column[_Index] = Field([])
    tensor_bytes: Column[Amount] = Field([])
    read_tensor: Column[_Index] = Field([])
    read_op: Column[_Index] = Field([])


def graph_fields(data: Any) -> dict[str, Any]:
    """The arguments of `Graph`, from a graph file's parsed content."""
    return dict(validate(_GraphFile, check_version(data, FORMAT, VERSION)))


def write_graph(graph: GraphData, path: PathLike) -> None:
    content = {"format": FORMAT, "version": VERSION} | {
        key: getattr(graph, key) for key in _GraphFile.model_fields
    }
    write_atomic(path, to_json(content, separators=(",", ":")))
