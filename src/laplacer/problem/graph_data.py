"""A graph's ops, tensors and groups, held as immutable arrays and checked once."""

import hashlib
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from laplacer.errors import LaplacerError, printable, suggest
from laplacer.problem.arrays import Bools, Floats, Ints, number_by_first
from laplacer.problem.columns import (
    as_tuple,
    bad_amount,
    check_length,
    device_number,
    frozen_column,
    index_column,
    is_given,
    text_column,
)
from laplacer.problem.op_sizes import MAX_DIMS, NO_SIZES, UNKNOWN_BATCH, OpSizes
from laplacer.problem.ordering import topological_order
from laplacer.problem.units import LARGEST, SMALLEST

MAX_OPS = 5_000_000
AMOUNT_COLUMNS = ("flops", "bytes_moved", "state_bytes", "weight_bytes", "gradient_bytes")
FLAG_COLUMNS = ("backward", "half")
TEXT_COLUMNS = ("op_types", "modules")
_UNSET: Any = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GraphData:
    """The fields of a `Graph`, without its methods.

    The modules that implement those methods take this class, which avoids an import cycle. Ops need not be
    listed in topological order: `order` is one. Columns that are left out are filled in.
    """

    op_names: tuple[str, ...]
    # One entry per tensor, then one per read: op `read_op[i]` reads tensor `read_tensor[i]`.
    tensor_producer: Ints = _UNSET
    tensor_bytes: Floats = _UNSET
    read_tensor: Ints = _UNSET
    read_op: Ints = _UNSET
    # An op's time on a device is the first that is not NaN of `kind_seconds[device.kind]`,
    # `seconds`, and an estimate from its sizes, or from `flops` (16-bit if `half`) and `bytes_moved`.
    kind_seconds: Mapping[str, Floats] = field(default_factory=dict)
    seconds: Floats = _UNSET
    flops: Floats = _UNSET
    bytes_moved: Floats = _UNSET
    half: Bools = _UNSET
    state_bytes: Floats = _UNSET  # all that stays resident: weights, gradients, optimizer slots, cache
    weight_bytes: Floats = _UNSET  # the weights' and buffers' part of `state_bytes`
    gradient_bytes: Floats = _UNSET  # weight gradients that are complete once this op has run
    group_of: Ints = _UNSET
    backward: Bools = _UNSET
    op_types: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    # The distinct sizes of ops, and each op's row or `NO_SIZES`. Like `flops`, they are the whole batch's.
    op_sizes: tuple[OpSizes, ...] = ()
    sizes_of: Ints = _UNSET
    tensor_batch_dim: Ints = _UNSET  # or `NO_BATCH`, or by default `UNKNOWN_BATCH`
    mixes_samples: Bools = _UNSET  # on a part of the batch, this op may give another result
    pinned: Mapping[str, int] = field(default_factory=dict)  # op name -> its group's device
    barred: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    name: str = "graph"
    batch_size: int | None = None
    info: Mapping[str, Any] = field(default_factory=dict)  # JSON facts from the source; plans keep them
    replicas: int = 1  # above 1, this is one replica's share of the batch; see `replica_share`
    split_from: Self | None = None  # set by `split_batch`
    order: Ints = field(init=False)

    def __post_init__(self) -> None:
        count, tensors = len(self.op_names), len(self.tensor_producer)
        if not 0 < count <= MAX_OPS:
            raise LaplacerError(f"the graph has {count:,} ops. It needs between 1 and {MAX_OPS:,}.")
        self._set("op_names", text_column("op_names", self.op_names))
        if len(self.op_index) * self.microbatches != count:
            repeated = Counter(self.op_names).most_common(1)[0][0]
            raise LaplacerError(f"two ops are named {repeated!r}. Give each a name of its own.")
        for column in TEXT_COLUMNS:
            self._set(column, text_column(column, getattr(self, column)) or ("",) * count)
            check_length(column, len(getattr(self, column)), count)
        for column in FLAG_COLUMNS:
            self._set(column, frozen_column(column, getattr(self, column), np.bool_, count, False))
        for column in AMOUNT_COLUMNS:
            self._set(column, self._amounts(column, getattr(self, column), 0.0))
        self._set("seconds", self._amounts("seconds", self.seconds, np.nan))
        kinds = {
            kind: self._amounts(f"seconds on {kind}", t, np.nan) for kind, t in self.kind_seconds.items()
        }
        self._set("kind_seconds", kinds)
        groups = frozen_column("group_of", self.group_of, np.int64, count, np.arange(count))
        self._set("group_of", frozen_column("group_of", number_by_first(groups), np.int32, count))
        self._set("tensor_producer", index_column("tensor_producer", self.tensor_producer, tensors, count))
        self._set("tensor_bytes", self._amounts("output bytes", self.tensor_bytes, 0.0, self.tensor_producer))
        self._set_reads()
        self._set_sizes()
        self._set_rules()
        self._set_facts()
        order = self._gpipe_order() if self.split_from else topological_order(self.op_names, *self.edges)
        self._set("order", frozen_column("order", order, np.int32, count))

    def _gpipe_order(self) -> Ints:
        """Each micro-batch's forward pass in turn, then each one's backward pass."""
        whole, (producers, readers) = self.whole, self.whole.edges
        order = (whole.order + whole.num_ops * np.arange(self.microbatches, dtype=np.int32)[:, None]).ravel()
        if (whole.backward[producers] > whole.backward[readers]).any():
            return order  # a forward op needs a backward one, so the passes cannot be separated
        return order[np.argsort(self.backward[order], kind="stable")]

    def _set(self, column: str, value: Any) -> None:
        object.__setattr__(self, column, value)

    def _amounts(self, column: str, values: ArrayLike, default: float, owners: Ints | None = None) -> Floats:
        amounts: Floats = frozen_column(
            column, values, np.float64, self.num_ops if owners is None else len(owners), default
        )
        if values is _UNSET:
            return amounts
        bad = (amounts < 0) | (amounts > LARGEST) | (np.isnan(amounts) & ~np.isnan(default))
        if bad.any():
            row = int(bad.argmax())
            op = self.op_names[row if owners is None else owners[row]]
            raise bad_amount(op, column, float(amounts[row]))
        # Negative zero counts as tiny, so that it cannot change the fingerprint.
        if (tiny := (amounts < SMALLEST) & ((amounts > 0) | np.signbit(amounts))).any():
            return frozen_column(column, np.where(tiny, 0, amounts), np.float64, len(amounts))
        return amounts

    def _set_sizes(self) -> None:
        rows = self.op_sizes
        if not (isinstance(rows, list | tuple) and set(map(type, rows)) <= {OpSizes}):
            raise LaplacerError(f"op_sizes = {reprlib.repr(rows)}. Give a tuple of `OpSizes`.")
        self._set("op_sizes", tuple(rows))
        for column, length, unknown, limit in (
            ("sizes_of", self.num_ops, NO_SIZES, len(rows)),
            ("tensor_batch_dim", self.num_tensors, UNKNOWN_BATCH, MAX_DIMS),
        ):
            if is_given(values := getattr(self, column), length):
                values = frozen_column(column, values, np.int64, length)
                self._set(column, index_column(column, values, length, limit, unknown))
            else:
                self._set(column, frozen_column(column, (), np.int32, length, unknown))
        mixes = self.mixes_samples if is_given(self.mixes_samples, self.num_ops) else ()
        self._set("mixes_samples", frozen_column("mixes_samples", mixes, np.bool_, self.num_ops, False))

    def _set_rules(self) -> None:
        for column in ("pinned", "barred"):
            if not isinstance(rules := getattr(self, column), Mapping):
                raise LaplacerError(
                    f"{column} = {reprlib.repr(rules)}. Give a dict from op names to devices."
                )
            for name in rules:
                self.index_of(name)
        self._set("pinned", {name: device_number(name, device) for name, device in self.pinned.items()})
        bars = {
            name: tuple(device_number(name, one) for one in as_tuple(d)) for name, d in self.barred.items()
        }
        self._set("barred", bars)

    def _set_facts(self) -> None:
        batch = self.batch_size
        if batch is not None and not (isinstance(batch, Integral) and 1 <= batch < 2**63):
            raise LaplacerError(f"batch_size = {reprlib.repr(batch)}. Give a whole number from 1, or none.")
        if not (isinstance(self.info, Mapping) and isinstance(self.info.get("state", {}), Mapping)):
            raise LaplacerError(f"info = {reprlib.repr(self.info)}. It, and its `state`, must be dicts.")
        self._set("batch_size", batch and int(batch))
        self._set("name", printable(self.name))

    def _set_reads(self) -> None:
        """Reads are kept sorted by tensor, and reading a tensor twice counts once."""
        tensors = index_column("read_tensor", self.read_tensor, len(self.read_tensor), self.num_tensors)
        ops = index_column("read_op", self.read_op, len(tensors), self.num_ops)
        keys = np.sort(tensors.astype(np.int64) * self.num_ops + ops)
        keys = keys[np.diff(keys, prepend=-1) > 0]  # `np.unique` hashes, which is ten times slower
        self._set("read_tensor", frozen_column("read_tensor", keys // self.num_ops, np.int32, len(keys)))
        self._set("read_op", frozen_column("read_op", keys % self.num_ops, np.int32, len(keys)))

    @property
    def num_ops(self) -> int:
        return len(self.op_names)

    @property
    def num_tensors(self) -> int:
        return len(self.tensor_producer)

    @cached_property
    def num_groups(self) -> int:
        return int(self.group_of.max()) + 1

    @property
    def edges(self) -> tuple[Ints, Ints]:
        """The producer and the consumer of each read."""
        return self.tensor_producer[self.read_tensor], self.read_op

    @cached_property
    def op_index(self) -> dict[str, int]:
        return {name: op for op, name in enumerate(self.whole.op_names)}

    def index_of(self, name: str) -> int:
        if not isinstance(name, str) or name not in self.op_index:
            raise LaplacerError(f"{self.name} has no op {name!r}. {suggest(str(name), self.op_index)}")
        return self.op_index[name]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies ops and tensors. Times and groups are left out: a plan survives a change of those."""
        if self.split_from:
            return self.split_from.fingerprint
        arrays = (self.tensor_producer, self.tensor_bytes, self.read_tensor, self.read_op)
        content = "\0".join(self.op_names).encode() + b"".join(array.tobytes() for array in arrays)
        return hashlib.sha256(content).hexdigest()[:16]

    def per_group(self, values: ArrayLike) -> Floats:
        """Sum one value per op over each group."""
        return np.bincount(self.group_of, np.asarray(values, float), self.num_groups).astype(np.float64)

    @property
    def whole(self) -> Self:
        """This graph before `split_batch`."""
        return self.split_from or self

    @property
    def microbatches(self) -> int:
        return self.num_ops // self.whole.num_ops


SomeGraph = TypeVar("SomeGraph", bound=GraphData)


def check_op_count(count: int) -> None:
    """Readers call this before they build anything, so that a file with too many ops is refused at once."""
    if count > MAX_OPS:
        raise LaplacerError(f"{count:,} ops are past the limit of {MAX_OPS:,}. Plan a part of them.")
