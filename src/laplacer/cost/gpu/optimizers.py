"""The time of an optimizer's update, as `torch.optim` runs it on CUDA."""

import math

from laplacer.cost.gpu.estimate import is_gpu, stream_of
from laplacer.cost.gpu.launches import cost_of
from laplacer.problem import Device
from laplacer.sources.options import OPTIMIZER_COPIES, optimizer_name

# The `_foreach_` calls of each update with its default settings, as the times that each reads or writes
# a tensor as large as the weights. Adam's: lerp_, mul_, addcmul_, sqrt, div_, add_, addcdiv_.
_ADAM = (3, 2, 3, 2, 2, 2, 4)
_FOREACH_CALLS = {
    "sgd": (3,),
    "momentum": (2, 3, 3),
    "rmsprop": (2, 3, 2, 2, 4),
    "adagrad": (3, 2, 2, 2, 4),
    "adam": _ADAM,
    "adamw": (2, *_ADAM),
}
_TENSORS_PER_LAUNCH = 48
_HOST_SECONDS = 1e-6  # for each tensor of each call; assumed


def optimizer_seconds(device: Device, optimizer: str, weight_bytes: float, tensors: int) -> float:
    """The time to update `tensors` weights of `weight_bytes` in all. Zero on a device without rates.

    The default implementation makes a pass over memory for each step of its formula. A fused one reads
    the weights, the gradients and the slots once.
    """
    name, sheet = optimizer_name(optimizer), device.datasheet
    if sheet is None or not weight_bytes:
        return 0.0
    calls = (2 * OPTIMIZER_COPIES[name] - 1,) if name.startswith("fused_") else _FOREACH_CALLS[name]
    nbytes, launches = (
        sum(calls) * weight_bytes,
        len(calls) * math.ceil(max(tensors, 1) / _TENSORS_PER_LAUNCH),
    )
    if not is_gpu(device):
        return nbytes / sheet.memory_bandwidth / device.speed + launches * device.launch_overhead
    cost = cost_of([[stream_of("pointwise", nbytes)]], sheet)
    seconds = cost.seconds[0] / device.speed + launches * cost.launches[0] * device.launch_overhead
    return float(max(seconds, _HOST_SECONDS * tensors * len(calls) * bool(device.known_kind)))
