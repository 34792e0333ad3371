"""What a block of rows would make each format do: the counts that a device's model prices.

The rows are cut into chunks and read once. Tables indexed [i, j] then describe the block of chunks
i to j - 1, for every i < j.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from laplacer.jit import cached_njit
from laplacer.spmv.formats import FORMATS, find_diagonals
from laplacer.spmv.kernels import LANES, TILE
from laplacer.spmv.layout import Block
from laplacer.spmv.matrix import Rows

TERMS = ("blocks", "rows", "slots", "width", "tail", "ragged", "chained", "near", "middle", "far")
MAX_PADDING = 3  # slots stored for each entry and row of a block
MAX_DIAGONALS = 512
MAX_HEAD = 32  # HYB's ELL part is at most this wide,
HEAD_SHARE = 0.5  # and this share of the rows fills it
SHORT_ROW = 8  # further entries wait for the running sum: they are `chained`
LINE_BYTES = 64
CACHE_LINES = (2**9, 2**14, 2**17)  # 32 KiB, 1 MiB and 8 MiB, missed by `near`, `middle` and `far` reads


class Structure(NamedTuple):
    cuts: NDArray  # the first row of each chunk, then the number of rows
    counts: NDArray  # [i, j, format, term]
    bytes: NDArray  # [i, j, format], the block's arrays and its part of y
    traffic: NDArray  # [i, j, format], those bytes, x, and y again: a line is read before it is written
    allowed: NDArray  # [i, j, format], false where padding is past the limit, or i ≥ j
    first_column: NDArray  # [i, j]
    num_columns: NDArray  # [i, j], the stretch of x from the block's first column to its last
    entries: NDArray  # [i, j]
    itemsize: int

    def block(self, i: int, j: int, format: int, device: int, seconds: float) -> Block:
        column = int(self.first_column[i, j])
        return Block(
            rows=range(self.cuts[i], self.cuts[j]),
            columns=range(column, column + int(self.num_columns[i, j])),
            format=FORMATS[format],
            width=int(self.counts[i, j, format, TERMS.index("width")]),
            device=device,
            nonzeros=int(self.entries[i, j]),
            bytes=int(self.bytes[i, j, format]),
            predicted_time=seconds,
        )


def cut_by_work(rows: Rows, shares: NDArray) -> NDArray:
    """Row boundaries that divide entries + rows in proportion to `shares`."""
    work = rows.starts.astype(np.int64) + np.arange(len(rows.starts))
    inner = np.searchsorted(work, np.cumsum(shares)[:-1] / np.sum(shares) * work[-1])
    return np.concatenate(([0], inner, [len(work) - 1]))


def describe(rows: Rows, cuts: NDArray) -> Structure:
    itemsize, index_size = rows.values.itemsize, rows.columns.itemsize
    lengths, longest, ragged = _row_lengths(rows.starts, cuts)
    misses, lowest, highest = _read_columns(
        rows.starts, rows.columns, cuts, (LINE_BYTES // itemsize).bit_length() - 1
    )
    height, entries = _spans(cuts), _spans(rows.starts[cuts].astype(np.int64))
    longer = _totals(np.cumsum(lengths[:, :0:-1], axis=1)[:, ::-1])  # [i, j, k]: rows of over k entries
    in_head = longer >= np.maximum(HEAD_SHARE * height, 1)[..., None]
    tail = entries - (longer * in_head).sum(-1)
    head, widest, diagonals = in_head.sum(-1), _maxima(longest), _count_diagonals(rows, cuts)
    lanes, tiles = -(-height // LANES) * LANES, -(-height // TILE) * TILE
    pair, triple, none = itemsize + index_size, itemsize + 2 * index_size, np.zeros_like(height)
    by_format = {  # slots, width, tail, bytes
        "csr": (entries, none, none, entries * pair + 2 * height * index_size),
        "coo": (entries, none, none, entries * triple),
        "ell": (lanes * widest, widest, none, lanes * widest * pair),
        "dia": (tiles * diagonals, diagonals, none, tiles * diagonals * itemsize),
        "hyb": (lanes * head, head, tail, lanes * head * pair + tail * triple),
    }
    slots, width, tails, stored = (np.stack(c, -1) for c in zip(*map(by_format.get, FORMATS), strict=True))
    shared = [
        _totals(ragged),
        entries - longer[..., :SHORT_ROW].sum(-1),
        *np.moveaxis(_totals(misses), -1, 0),
    ]
    columns = [1.0, height[..., None], slots, width, tails, *(count[..., None] for count in shared)]
    counts = np.stack(np.broadcast_arrays(*columns), -1)
    dia = FORMATS.index("dia")
    counts[..., dia, TERMS.index("ragged") :] = 0  # DIA reads x in order and has no row lengths
    # A tile's worth of slack a side lets a small matrix take any format.
    allowed = (height > 0)[..., None] & (slots <= MAX_PADDING * (entries + height)[..., None] + TILE**2)
    allowed[..., dia] &= diagonals <= MAX_DIAGONALS
    first = np.where(entries > 0, -_maxima(-lowest), 0)
    reach = np.where(entries > 0, _maxima(highest) + 1 - first, 0)
    y_bytes, x_bytes = height * itemsize, np.minimum(reach * itemsize, entries * LINE_BYTES)
    stored += y_bytes[..., None]
    traffic = stored + (x_bytes + y_bytes)[..., None]
    return Structure(cuts, counts, stored, traffic, allowed, first, reach, entries, itemsize)


def _spans(running: NDArray) -> NDArray:
    return np.maximum(running[None] - running[:, None], 0)


def _totals(per_chunk: NDArray) -> NDArray:
    return _spans(np.cumsum(np.insert(per_chunk, 0, 0, axis=0), axis=0))


def _maxima(per_chunk: NDArray) -> NDArray:
    edges = np.arange(len(per_chunk) + 1)
    inside = np.where(edges > edges[:, None], np.insert(per_chunk, 0, 0), per_chunk.min(initial=0))
    return np.maximum.accumulate(inside, axis=1)


def _count_diagonals(rows: Rows, cuts: NDArray) -> NDArray:
    """Distinct diagonals. Each counts in the first chunk of the block that has it."""
    fresh = np.zeros((len(cuts), len(cuts)), np.int64)
    last_seen: dict[int, int] = {}
    room = np.empty(MAX_DIAGONALS + 1, np.int64)
    for chunk, (start, stop) in enumerate(pairwise(cuts.tolist())):
        offsets = find_diagonals(rows.starts[start : stop + 1], rows.columns, room) - start
        if len(offsets) > MAX_DIAGONALS:
            fresh[: chunk + 1, chunk + 1] = len(offsets)
            continue
        after = np.array([last_seen.get(offset, -1) + 1 for offset in offsets.tolist()], np.int64)
        fresh[: chunk + 1, chunk + 1] = np.cumsum(np.bincount(after, minlength=chunk + 1))
        last_seen.update(dict.fromkeys(offsets.tolist(), chunk))
    return np.cumsum(fresh, axis=1)


@cached_njit(nogil=True)
def _row_lengths(starts: NDArray, cuts: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Per chunk: a histogram of lengths, the longest, and how often the length changes."""
    lengths = np.zeros((len(cuts) - 1, MAX_HEAD + 1), np.int64)
    longest, ragged = np.zeros(len(cuts) - 1, np.int64), np.zeros(len(cuts) - 1, np.int64)
    previous = 0
    for chunk in range(len(cuts) - 1):
        for row in range(cuts[chunk], cuts[chunk + 1]):
            length: Any = np.int64(starts[row + 1]) - np.int64(starts[row])
            lengths[chunk, min(length, MAX_HEAD)] += 1
            longest[chunk] = max(longest[chunk], length)
            ragged[chunk] += length != previous
            previous = length
    return lengths, longest, ragged


@cached_njit(nogil=True)
def _read_columns(
    starts: NDArray, columns: NDArray, cuts: NDArray, shift: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Per chunk: reads of x that miss each of three direct-mapped caches, and the extreme columns.

    A read that misses the smallest cache but follows a line in it is taken as prefetched.
    """
    near, middle, far = CACHE_LINES
    tags = np.full(near + middle + far, -1, np.int32)
    misses = np.zeros((len(cuts) - 1, 3), np.int64)
    lowest, highest = np.zeros(len(cuts) - 1, np.int64), np.zeros(len(cuts) - 1, np.int64)
    for chunk in range(len(cuts) - 1):
        low, high, missed_near, missed_middle, missed_far = 2**31, 0, 0, 0, 0
        for k in range(uint64(starts[cuts[chunk]]), uint64(starts[cuts[chunk + 1]])):
            column: Any = np.int64(columns[k])
            low, high, line = min(low, column), max(high, column), column >> shift
            a = uint64(line & (near - 1))
            if tags[a] != line:
                b, c = uint64(near + (line & (middle - 1))), uint64(near + middle + (line & (far - 1)))
                jumped = tags[uint64((line - 1) & (near - 1))] != line - 1
                missed_near += jumped
                missed_middle += jumped & (tags[b] != line)
                missed_far += jumped & (tags[c] != line)
                tags[a] = tags[b] = tags[c] = line
        misses[chunk, 0], misses[chunk, 1], misses[chunk, 2] = missed_near, missed_middle, missed_far
        lowest[chunk], highest[chunk] = low, high
    return misses, lowest, highest
