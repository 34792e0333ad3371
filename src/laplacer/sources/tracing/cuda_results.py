"""Where CUDA's kernel returns or reads something else than the CPU's, a trace records CUDA's.

`runtime/portable_ops.py` makes the CPU's kernels follow.
"""

from typing import Any

from laplacer.sources.tracing.aten_calls import aten

_WITH_STATISTICS = (aten.native_layer_norm.default, aten.native_batch_norm.default)


def results_on_cuda(func: Any, result: Any) -> Any:
    """The results as CUDA gives them: a 16-bit norm keeps its statistics in float32."""
    if func not in _WITH_STATISTICS:
        return result
    output, *statistics = result
    return output, *(each.float() if each.itemsize == 2 else each for each in statistics)


def arguments_read_on_cuda(func: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments, with `None` for those that CUDA's kernel ignores, so that nothing keeps them."""
    if func is aten.native_batch_norm_backward.default and args[7]:  # running statistics, in training
        return *args[:3], None, None, *args[5:]
    if func is aten.log_sigmoid_backward.default:  # a buffer that only the CPU fills
        return *args[:2], None
    return args
