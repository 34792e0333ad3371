"""A graph's ops and tensors as rows, with names in place of indices."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.arrays import floats, ints
from laplacer.problem.columns import bad_amount
from laplacer.problem.graph_data import AMOUNT_COLUMNS, FLAG_COLUMNS, MAX_OPS, SomeGraph
from laplacer.problem.units import LARGEST

_NUMBERS = (float, int, Real)  # the first two only because they are far quicker to test


@dataclass(frozen=True, slots=True)
class Op:
    """One row of a `Graph`, whose fields explain these. `seconds` may map device kinds to times."""

    name: str
    seconds: float | Mapping[str, float] | None = None
    flops: float = 0.0
    bytes_moved: float = 0.0
    half: bool = False
    state_bytes: float = 0.0
    weight_bytes: float = 0.0
    gradient_bytes: float = 0.0
    group: Hashable | None = None  # ops with equal labels share a device; by default the op's name
    backward: bool = False
    op_type: str = ""
    module: str = ""

    def __post_init__(self) -> None:
        times = self.seconds.values() if isinstance(self.seconds, Mapping) else [self.seconds]
        amounts = [("seconds", time) for time in times if time is not None]
        for column, value in amounts + [(column, getattr(self, column)) for column in AMOUNT_COLUMNS]:
            check_amount(self.name, column, value)
        if not isinstance(self.group, Hashable):
            raise LaplacerError(f"op {self.name!r} has group = {self.group!r}. Give a name or a number.")


def check_amount(op: str, column: str, value: Any) -> None:
    if not isinstance(value, _NUMBERS) or not 0 <= value <= LARGEST:  # type: ignore[operator]
        raise bad_amount(op, column, value)


OP_COLUMNS = dict.fromkeys(column.name for column in fields(Op)[1:]).keys()


class GraphRows:
    """Collects ops and tensors in any order, for `build_graph`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.tensors: list[tuple[str, float, list[str]]] = []

    def add_op(self, name: str, **columns: Any) -> None:
        """Add an op; see `Op` for the columns."""
        if len(self.ops) == MAX_OPS:
            raise LaplacerError(f"the graph is past the limit of {MAX_OPS:,} ops. Plan a part of it.")
        for key in columns.keys() - OP_COLUMNS:
            raise LaplacerError(f"op {name!r} has the unknown column {key!r}. {suggest(key, OP_COLUMNS)}")
        self.ops.append(Op(name, **columns))

    def add_tensor(self, producer: str, size: float, consumers: Iterable[str] = ()) -> None:
        check_amount(producer, "output bytes", size)
        self.tensors.append((producer, size, [consumers] if isinstance(consumers, str) else list(consumers)))


def build_graph(rows: GraphRows, graph_class: type[SomeGraph], fields: dict[str, Any]) -> SomeGraph:
    """Turn names into indices. `fields` are the graph's own, such as `name`."""
    index = {op.name: number for number, op in enumerate(rows.ops)}

    def find(name: str) -> int:
        if name not in index:
            raise LaplacerError(
                f"an edge names the unknown op {name!r}. {suggest(str(name), map(str, index))}"
            )
        return index[name]

    by_kind = [op.seconds if isinstance(op.seconds, Mapping) else {} for op in rows.ops]
    kinds = dict.fromkeys(kind for times in by_kind for kind in times)
    labels = [op.name if op.group is None else op.group for op in rows.ops]
    groups = {label: number for number, label in enumerate(labels)}
    seconds: list[Any] = [None if isinstance(op.seconds, Mapping) else op.seconds for op in rows.ops]
    for column in (*AMOUNT_COLUMNS, *FLAG_COLUMNS):
        fields[column] = [getattr(op, column) for op in rows.ops]
    return graph_class(
        op_names=tuple(op.name for op in rows.ops),
        op_types=tuple(op.op_type for op in rows.ops),
        modules=tuple(op.module for op in rows.ops),
        seconds=floats(seconds),
        kind_seconds={str(kind): floats([times.get(kind, np.nan) for times in by_kind]) for kind in kinds},
        group_of=ints([groups[label] for label in labels]),
        tensor_producer=ints([find(producer) for producer, _, _ in rows.tensors]),
        tensor_bytes=floats([size for _, size, _ in rows.tensors]),
        read_tensor=ints([t for t, (_, _, readers) in enumerate(rows.tensors) for _ in readers]),
        read_op=ints([find(reader) for _, _, readers in rows.tensors for reader in readers]),
        **fields,
    )
