"""The time of each form of kernel. Every argument's fields are arrays, with one entry for each kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.gpu.kernels import Attention, Product, Stream
from laplacer.problem.arrays import Floats
from laplacer.problem.hardware import Datasheet

Coefficients = Mapping[str, Any]  # coefficients.yaml explains each

# The tiles that a library picks from, with the longer side first.
_TILES = ((256, 128), (128, 128), (128, 64), (128, 32), (64, 64), (64, 16), (32, 32))
_SHORTEST_SLICE = 256  # of k, where idle SMs take a share of it
_QUERY_TILE, _KEY_TILE = 128, 64
_SM_RATE = 2 * 128 * 1.4e9  # FLOP/s of an SM that starts 128 instructions in each cycle
_WARP_PRODUCT_RATE = 9  # times `issue_rate`: all that tensor cores give to kernels written for Ampere
_SM_SHARE_OF_BANDWIDTH = 2  # one block draws at most this many times its SM's even share
_ENTRY_BYTES = {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2, "float8": 1}


class Rates(NamedTuple):
    """A GPU's figures for kernels of some dtypes."""

    peak_flops: Any
    entry_bytes: Any
    bandwidth: Any
    issue_rate: Any  # as FLOP/s. Up to twice float32's peak, where an SM has half as many float32 units
    sms: Any

    @classmethod
    def of(cls, sheet: Datasheet, dtypes: Any) -> "Rates":
        plain = sheet.peak_flops["float32"]
        peaks, sizes = (np.array([of[dtype] for dtype in dtypes]) for of in (sheet.peak_flops, _ENTRY_BYTES))
        issue_rate = min(max(sheet.sms * _SM_RATE, plain), 2 * plain)
        return cls(peaks, sizes, sheet.memory_bandwidth, issue_rate, sheet.sms)


def kernel_seconds(kernels: Product | Attention | Stream, gpu: Rates, fit: Coefficients) -> Floats:
    """Without the fixed cost of a launch. Computing and moving bytes overlap, and neither beats its peak."""
    moving = kernels.nbytes / gpu.bandwidth * fit["traffic"] * fit["memory"]
    if isinstance(kernels, Product):
        computing = _throttled(_product(kernels, gpu, fit), fit)
    elif isinstance(kernels, Attention):
        computing = _throttled(_attention(kernels, gpu, fit), fit)
    else:
        computing = (kernels.elements * fit["work"] + kernels.rows * fit["edge"]) / gpu.issue_rate
        computing = computing * fit["issue"] * np.maximum(gpu.sms / kernels.blocks, 1)
        moving = moving * np.maximum(gpu.sms / _SM_SHARE_OF_BANDWIDTH / kernels.blocks, 1)
    least = np.maximum(kernels.flops / gpu.peak_flops, kernels.nbytes / gpu.bandwidth)
    seconds: Floats = np.maximum(_overlapped(computing, moving, fit["overlap"]), least)
    return seconds


def _overlapped(first: Any, second: Any, power: Any) -> Any:
    """Their sum if `power` is 1, and nearer to the longer one as it grows."""
    longer = np.maximum(np.maximum(first, second), 1e-30)
    return longer * (1 + (np.minimum(first, second) / longer) ** power) ** (1 / power)


def _throttled(seconds: Any, fit: Coefficients) -> Any:
    """A long run of dense arithmetic meets the power limit, and the clock falls."""
    return seconds * (1 + fit["throttle"] * fit["power"] * seconds / (seconds + fit["burst"]))


def _waves(tiles: Any, gpu: Rates, fit: Coefficients) -> Any:
    """Each SM works on one tile at a time. The idle SMs of the last wave cost a share of their time."""
    even = np.maximum(tiles / gpu.sms, 1)
    return even + np.minimum(fit["last_wave"], 1) * (np.ceil(even) - even)


def _product(kernels: Product, gpu: Rates, fit: Coefficients) -> Any:
    """The best of the tiles. A large one wastes SMs and padding, and a small one loads more for each FLOP."""
    tensor = kernels.on_tensor_cores
    per_flop = fit["work"] * np.where(tensor, fit["tensor"], fit["plain"]) / gpu.peak_flops
    per_load = np.where(tensor, fit["tensor_load"], fit["plain_load"]) * gpu.entry_bytes / gpu.issue_rate
    per_load = per_load * fit["load"] * np.where(kernels.is_misaligned, fit["misaligned"], 1)
    per_result = fit["edge"] * fit["issue"] / gpu.issue_rate
    long, short = np.maximum(kernels.m, kernels.n), np.minimum(kernels.m, kernels.n)
    best = np.inf
    for height, width in _TILES:
        tiles = kernels.batch * np.ceil(long / height) * np.ceil(short / width)
        slices = np.maximum(np.minimum(gpu.sms / tiles, kernels.k / _SHORTEST_SLICE) ** fit["split"], 1)
        step = np.hypot(2 * height * width * per_flop, (height + width) * per_load)
        tile = kernels.k / slices * step + height * width * per_result
        best = np.minimum(best, _waves(tiles, gpu, fit) * gpu.sms * tile)
    return best


def _attention(kernels: Attention, gpu: Rates, fit: Coefficients) -> Any:
    """A block takes a tile of queries over all keys, or if causal over those up to its diagonal."""
    rows = np.minimum(np.ceil(kernels.queries / _KEY_TILE) * _KEY_TILE, _QUERY_TILE)
    tiles = kernels.heads * np.ceil(kernels.queries / rows)
    keys = np.ceil(kernels.keys / _KEY_TILE) * _KEY_TILE
    keys = np.where(kernels.is_causal, np.minimum((keys + rows) / 2, keys), keys)
    slices = np.maximum(np.minimum(gpu.sms / tiles, keys / _SHORTEST_SLICE) ** fit["split"], 1)
    rate = np.minimum(gpu.peak_flops / fit["tensor"], _WARP_PRODUCT_RATE * gpu.issue_rate)
    products = 2 * kernels.width * kernels.products * fit["work"] / rate
    softmax = (fit["edge"] + kernels.extras * fit["score_extra"]) * fit["issue"] / gpu.issue_rate
    return _waves(tiles, gpu, fit) * gpu.sms * rows * keys / slices * (products + softmax)
