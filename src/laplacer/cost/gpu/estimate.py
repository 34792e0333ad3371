"""The time of each op of a graph on one GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from laplacer.cost.gpu.convolutions import CONVOLUTIONS
from laplacer.cost.gpu.fusion import fuse
from laplacer.cost.gpu.kernels import Kernel, Stream, Target
from laplacer.cost.gpu.launches import Cost, cost_of, kernels_of, usual_product
from laplacer.problem import Device, Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats
from laplacer.problem.hardware import Datasheet
from laplacer.problem.op_sizes import NO_SIZES

_LARGE = 2.0**37  # FLOPs or bytes of a kernel that stands for many sizes, and is scaled to each


class Usage(NamedTuple):
    """Op `i` takes `time_share[i]` of the time of `launched[row_of[i]]`, and `launch_share[i]` of its
    fixed cost. It also streams `added_bytes[i]`."""

    launched: list[Sequence[Kernel]]
    row_of: Ints
    time_share: Floats
    launch_share: Floats
    added_bytes: Floats


def is_gpu(device: Device) -> bool:
    """Any device with rates is taken for one, unless its kind says otherwise."""
    return device.datasheet is not None and device.kind.casefold() != "cpu"


def covered_ops(graph: Graph, device: Device) -> Bools:
    """The ops that the GPU model can time on this device. A measured time still comes first."""
    return ((graph.sizes_of != NO_SIZES) | bool(device.known_kind)) & is_gpu(device)


def estimate(graph: Graph, sheet: Datasheet) -> Cost:
    """The cost of each op at its own size, which is that of one micro-batch of one replica."""
    usage = usage_of(graph, sheet)
    rows = cost_of([*usage.launched, [stream_of("pointwise", _LARGE)]], sheet)
    seconds = rows.seconds[usage.row_of] * usage.time_share + usage.added_bytes * rows.seconds[-1] / _LARGE
    launches = rows.launches[usage.row_of] * usage.launch_share
    return Cost(np.tile(seconds, graph.microbatches), np.tile(launches, graph.microbatches))


def stream_of(variant: str, nbytes: float) -> Stream:
    return Stream(variant, "float32", nbytes, 0, nbytes / 8)


def usage_of(graph: Graph, sheet: Datasheet) -> Usage:
    """Which kernels each op of `graph.whole` launches, and its share of their cost."""
    whole, parts = graph.whole, graph.microbatches * graph.replicas
    target = Target.of(sheet, graph.info.get("tf32"))
    resized = [row.resized(parts) for row in whole.op_sizes]
    rows = [part or row for part, row in zip(resized, whole.op_sizes, strict=True)]
    launched = [kernels_of(row, target) for row in rows]
    # The last entry of each is what an op without sizes reads.
    flops, nbytes, own_bytes, shrinks = (
        floats([*column, 0])[whole.sizes_of]
        for column in (
            [row.flops for row in whole.op_sizes],
            [row.bytes_moved for row in whole.op_sizes],
            [row.bytes_moved for row in rows],
            [part is None for part in resized],
        )
    )
    dtypes, dtype_of = math_dtypes(whole, target)
    peak = floats([sheet.peak_flops[dtype] for dtype in dtypes])[dtype_of]
    computing, moving = whole.flops / peak, whole.bytes_moved / sheet.memory_bandwidth
    roofline, of_sizes = (
        np.maximum(computing, moving),
        np.maximum(flops / peak, nbytes / sheet.memory_bandwidth),
    )
    # If an op's `flops` or `bytes_moved` no longer agree with its sizes, it scales as its roofline does.
    is_sized = of_sizes > 0
    share = np.divide(roofline, of_sizes, out=np.zeros(whole.num_ops), where=is_sized)
    share = np.where(shrinks, share / parts, share)

    # Any other op is a share of a large product or of a large copy, whichever bounds it.
    first, is_dense = len(launched), computing > moving
    launched += [*([usual_product(dtype, target, _LARGE, 0)] for dtype in dtypes)]
    launched += [[stream_of("pointwise", _LARGE)], [stream_of("fused", _LARGE)]]
    row_of = np.where(is_sized, whole.sizes_of, first + np.where(is_dense, dtype_of, len(dtypes)))
    share = np.where(is_sized, share, np.where(is_dense, whole.flops, whole.bytes_moved) / parts / _LARGE)
    launch_share = floats(roofline > 0)
    if graph.info.get("compiled"):
        fusion = fuse(whole, parts)
        is_fused = fusion.is_fused & ~is_dense
        moved = np.where(is_sized & (shrinks == 0), own_bytes, whole.bytes_moved / parts)
        share = np.where(is_fused, np.maximum(moved - fusion.saved_bytes, 0) / _LARGE, share)
        row_of = np.where(is_fused, len(launched) - 1, row_of)
        launch_share = np.where(is_fused, launch_share * fusion.launches, launch_share)
    # Every micro-batch but the first adds to the weights' gradients: two reads and a write.
    added_bytes = 3 * whole.gradient_bytes * (1 - 1 / graph.microbatches) * is_sized
    return Usage(launched, row_of, share, launch_share, added_bytes)


def math_dtypes(graph: Graph, target: Target) -> tuple[list[str], Ints]:
    """The dtypes that ops compute in, as far as `half` and `op_types` tell, and each op's."""
    half = "bfloat16" if "bfloat16" in (graph.info.get("autocast"), graph.info.get("dtype")) else "float16"
    full = "float64" if graph.info.get("dtype") == "float64" else "float32"
    names = {name for name in set(graph.op_types) if name.removesuffix(".backward") in CONVOLUTIONS}
    is_convolution = np.fromiter(map(names.__contains__, graph.op_types), bool, graph.num_ops)
    return [target.math_dtype(full), target.math_dtype(full, True), half], np.where(
        graph.half, 2, is_convolution
    )
