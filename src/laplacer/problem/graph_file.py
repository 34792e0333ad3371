"""The graph file: JSON with one list per column."""

from typing import Annotated, Any

from pydantic import Field

from laplacer.errors import LaplacerError
from laplacer.problem.files import Column, PathLike, Record, check_version, to_json, validate, write_atomic
from laplacer.problem.graph_data import GraphData
from laplacer.problem.op_sizes import NO_SIZES, UNKNOWN_BATCH
from laplacer.problem.op_sizes_file import OpSizesRecord, sizes_as_json
from laplacer.problem.units import Amount

FORMAT, VERSION = "laplacer-graph", 2
_Index = Annotated[int, Field(ge=0, lt=2**31)]


class _Version1(Record):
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


class _Version2(_Version1):
    op_sizes: Column[OpSizesRecord] = Field([])
    sizes_of: Column[Annotated[int, Field(ge=NO_SIZES, lt=2**31)]] = Field([])
    tensor_batch_dim: Column[Annotated[int, Field(ge=UNKNOWN_BATCH, lt=2**31)]] = Field([])
    mixes_samples: Column[bool] = Field([])


def graph_fields(data: Any) -> dict[str, Any]:
    """The arguments of `Graph`, from a graph file's parsed content."""
    content = check_version(data, FORMAT, VERSION)
    if data["version"] == 1:  # version 2 only adds columns, and their defaults say that nothing is known
        return dict(validate(_Version1, content))
    stored = validate(_Version2, content)
    if stored.op_sizes and not stored.sizes_of:
        raise LaplacerError("sizes_of is missing. Give each op's row in op_sizes, or leave both out.")
    return dict(stored) | {"op_sizes": tuple(row.as_sizes() for row in stored.op_sizes)}


def write_graph(graph: GraphData, path: PathLike) -> None:
    content = {"format": FORMAT, "version": VERSION} | {
        key: getattr(graph, key) for key in _Version1.model_fields
    }
    if (graph.sizes_of != NO_SIZES).any():
        content |= {"op_sizes": list(map(sizes_as_json, graph.op_sizes)), "sizes_of": graph.sizes_of}
    if (graph.tensor_batch_dim != UNKNOWN_BATCH).any():
        content["tensor_batch_dim"] = graph.tensor_batch_dim
    if graph.mixes_samples.any():
        content["mixes_samples"] = graph.mixes_samples
    write_atomic(path, to_json(content, separators=(",", ":")))
