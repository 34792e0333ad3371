"""What fit_op_times.py believes before it sees data. A coefficient that no measurement reaches keeps this."""

SHARED = {"overlap": 3, "last_wave": 0.6, "split": 0.8, "tensor_load": 24, "plain_load": 3}
SHARED |= {"misaligned": 5, "score_extra": 20, "throttle": 0.1, "burst": 5e-4}
HOST = {"seconds": 10e-6, "plain": 1, "norm": 2, "product": 2, "convolution": 2.5, "attention": 4}
HOST |= {"inference": 1, "forward": 1.5, "backward": 1.2, "compiled": 0.8}
FIXED = ("plain", "inference")  # they define the host's unit

_PASSES = {"": 1, "_input_gradient": 1.1, "_weight_gradient": 1.2}


def _variant(traffic=1.1, work=1.0, edge=1.0, start=0.5):
    """In the order of `OF_A_VARIANT`."""
    return traffic, work, edge, 1.0, start


VARIANTS = {
    f"{batched}{name}": _variant(1.1, 1.1, 30, 0.8)
    for batched in ("", "batched_")
    for name in ("product", "plain_product")
}
VARIANTS |= {
    name + gradient: _variant(1.2, work * slower, 40, 1.2)
    for gradient, slower in _PASSES.items()
    for name, work in {
        "convolution": 1.15,
        "first_convolution": 1.5,
        "grouped_convolution": 1.5,
        "odd_grouped_convolution": 2,
        "planar_convolution": 1.3,
        "plain_convolution": 1.3,
        "winograd": 0.9,
    }.items()
}
# FlashAttention-2's paper has the backward pass at 63% of an A100's peak, where the forward pass reaches 73%.
VARIANTS |= {
    f"{name}_attention{backward}": _variant(1.2 * passes, work * slower, 15 * passes, 1.2 * passes)
    for backward, slower, passes in (("", 1, 1), ("_backward", 1.2, 2))
    for name, work in {"flash": 1.1, "efficient": 1.9, "plain_efficient": 1.4}.items()
}
VARIANTS |= {
    f"depthwise{layout}{gradient}": _variant(1.2, 12, 60, 1)
    for layout in ("", "_channels_last")
    for gradient in (*_PASSES, "_wide")
}
VARIANTS |= {
    f"batch_norm{layout}{mode}": _variant(traffic, 30, 1000, start)
    for layout in ("", "_channels_last")
    for mode, traffic, start in (("", 1.15, 0.8), ("_training", 1.7, 1.5), ("_backward", 1.8, 1.5))
}
VARIANTS |= {
    "pointwise": _variant(1.12, 15),
    "activation": _variant(1.12, 50),
    "winograd_filters": _variant(1.5, 100),
    "fused": _variant(1.2, 15),
    "fill": _variant(1.1, 5),
    "cast": _variant(1.15, 50),
    "strided": _variant(1.15, 70),
    "transposition": _variant(1.8, 100),
    "concatenation": _variant(1.2, 70, start=0.7),
    "layout_change": _variant(2, 50, start=1.5),
    "random": _variant(1.15, 60),
    "reduction": _variant(1.2, 20, 1000, 1),
    "column_reduction": _variant(1.4, 30, start=1.5),
    "softmax": _variant(1.15, 40, 1000),
    "block_softmax": _variant(1.3, 60, 10000),
    "long_softmax": _variant(2.1, 60, 10000),
    "softmax_backward": _variant(2.2, 40, 1000, 1),  # it first multiplies the gradient by the result
    "log_softmax_backward": _variant(1.4, 40, 1000),
    "layer_norm": _variant(1.2, 50, 20000, 0.8),
    "layer_norm_backward": _variant(1.8, 80, 20000, 2),
    "group_norm": _variant(1.7, 60, 600000, 2),
    "group_norm_backward": _variant(1.9, 60, 600000, 3),
    "pool": _variant(1.2, 30, 200),
    "pool_backward": _variant(1.5, 30, 300, 1),
    "resampling": _variant(1.3, 250),
    "lookup": _variant(1.2, 120),
    "scatter": _variant(2, 150, start=4),
    "sort": _variant(6, 1000, start=6),
}
