"""How long the host takes to issue each op: Python, the dispatcher, autograd and the launch."""

from functools import cache

import numpy as np

from laplacer.cost.gpu.coefficients import fitted
from laplacer.cost.gpu.convolutions import CONVOLUTIONS
from laplacer.cost.gpu.fusion import fuse
from laplacer.cost.gpu.launches import is_product
from laplacer.cost.gpu.products import ATTENTION
from laplacer.cost.gpu.streams import WITHOUT_KERNEL, family_of
from laplacer.cost.op_times import distinct_devices, measured_seconds
from laplacer.lowering.modules import OWN_CODE
from laplacer.problem import Cluster, Device, Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.problem.earlier_plans import RECURRENT

CALLS = ("nothing", "plain", "norm", "product", "convolution", "attention")
PASSES = ("inference", "forward", "backward", "compiled")  # `forward` records for autograd
_OPS_IN_A_COPY = 3
# The fitted figures are eager PyTorch's. This is generated code's time as a share of eager's: the geometric
# means for one device in benchmarks/results/host_time.md, to one decimal. They were measured on a CPU.
GENERATED_SHARE = {"training": 0.8, "inference": 1.0}


def issue_seconds(graph: Graph, cluster: Cluster, eager: bool = False) -> Floats:
    """The time to issue each op, with its share of the views and module calls that the graph leaves out.

    A part of the batch takes as long to issue as all of it. The time is zero for an op that was measured or
    launches nothing, and on devices of no known kind that state no `host_overhead`. Where the devices
    differ, the slowest host counts.

    It is the time of the code that `apply` generates, unless the model's own code runs: with `eager`, on a
    lone device, when it is compiled, or in a plan of modules.
    """
    overhead = np.zeros(graph.num_ops)
    for device in distinct_devices(cluster, {"memory", "host", "speed"})[0]:
        if seconds := host_overhead(device):
            overhead = np.maximum(overhead, seconds * np.isnan(measured_seconds(graph, device)))
    if not overhead.any():
        return overhead
    is_alone = cluster.num_devices == 1 and graph.replicas == 1
    if not (eager or is_alone or graph.info.get("compiled") or graph.info.get(OWN_CODE)):
        overhead = overhead * GENERATED_SHARE["training" if graph.backward.any() else "inference"]
    host, (calls, passes) = fitted()["host"], calls_and_passes(graph.whole)
    by_call, by_pass = floats([0, *(host[call] for call in CALLS[1:])]), floats([host[p] for p in PASSES])
    return floats(overhead * np.tile(by_call[calls] * by_pass[passes], graph.microbatches))


def copy_issue_seconds(cluster: Cluster) -> float:
    """An allocation, the copy, and the events on both streams. It is assumed, not measured."""
    return _OPS_IN_A_COPY * max(map(host_overhead, set(cluster.devices)))


def host_overhead(device: Device) -> float:
    """Seconds to issue a pointwise op without autograd."""
    if device.host_overhead is not None:
        return device.host_overhead
    return fitted()["host"]["seconds"] if device.known_kind and device.datasheet else 0.0


def calls_and_passes(graph: Graph) -> tuple[Ints, Ints]:
    """Each op's place in `CALLS` and in `PASSES`."""
    launches = (graph.flops > 0) | (graph.bytes_moved > 0)
    passes = ints(graph.backward) + int(graph.backward.any())
    if graph.info.get("compiled"):
        launches &= fuse(graph, graph.replicas).launches
        passes = np.full_like(passes, PASSES.index("compiled"))
    return ints(np.fromiter(map(_call_of, graph.op_types), int, graph.num_ops) * launches), passes


@cache
def _call_of(op_type: str) -> int:
    name = op_type.removesuffix(".backward")
    if name.removesuffix("_backward") in RECURRENT:  # a call of cuDNN too
        return CALLS.index("convolution")
    if is_product(name):
        return CALLS.index(
            "convolution" if name in CONVOLUTIONS else "attention" if name in ATTENTION else "product"
        )
    return CALLS.index(
        "nothing" if name in WITHOUT_KERNEL else "norm" if "norm" in family_of(name) else "plain"
    )
