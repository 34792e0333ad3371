"""Published times of single kernels, each with the sizes that a trace would record for it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from laplacer.fidelity import example_ops as ops
from laplacer.fidelity.data_files import (
    TEST,
    TRAIN,
    VALIDATION,
    Row,
    flag,
    is_training,
    positive,
    read_cases,
    split_of,
)
from laplacer.problem.op_sizes import OpSizes

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# NeuSight times one call on an idle GPU, so the host's time is inside. Short calls are little else.
_NEUSIGHT_FLOOR, _NEUSIGHT_SHORTEST = 10e-6, 200e-6
_MODEL_SPLITS = {"neusight:bert_large": TRAIN, "neusight:gpt2_large": VALIDATION}  # as for their whole steps


class Timing(NamedTuple):
    source: str
    family: str
    split: str  # a size falls into the same split on every GPU
    gpu: str
    ops: tuple[OpSizes, ...]
    seconds: float


def read_timings(folder: Path) -> list[Timing]:
    readers = {
        "aic_gemm": _aic_gemm,
        "aic_attention": _aic_attention,
        "deepbench_gemm": _deepbench_gemm,
        "deepbench_conv": _deepbench_conv,
        "neusight_matmul": _neusight_matmul,
        "neusight_conv": _neusight_conv,
        "neusight_vector": _neusight_vector,
        "neusight_model_ops": _neusight_model_op,
        "vidur_layer_ops": _vidur,
        "liger_torch_baselines": _liger,
    }
    return [one for name, reader in readers.items() for one in read_cases(folder / f"{name}.csv", reader)]


def _timing(row: Row, column: str, family: str, *run: OpSizes) -> Iterator[Timing]:
    if not row[column]:
        return
    source, seconds = row["source"].partition(":")[0], positive(row[column]) / 1e3
    if source == "neusight":
        if seconds < _NEUSIGHT_SHORTEST:
            return
        seconds -= _NEUSIGHT_FLOOR
    split = split_of(str([operand.shape for operand in run[0].operands]))
    yield Timing(source, family, split, row["gpu"], run, seconds)


def _sizes(row: Row, *columns: str) -> list[int]:
    return [int(positive(row[column])) for column in columns]


def _product(row: Row, column: str, sizes: list[int], batch: int = 1) -> Iterator[Timing]:
    (m, n, k), dtype = sizes, _DTYPES[row["dtype"]]
    family = "products, float32" if dtype == "float32" else "products, 16 bits"
    yield from _timing(row, column, family, ops.product(batch, m, n, k, dtype))


def _aic_gemm(row: Row) -> Iterator[Timing]:
    if row["dtype"] != "fp8":  # the float8 rows also quantise, in a kernel of their own
        yield from _product(row, "time_ms", _sizes(row, *"mnk"))


def _aic_attention(row: Row) -> Iterator[Timing]:
    if row["kernel"] in ("flash_attn", "flash_attn_fa2"):  # the others are not PyTorch's kernel
        batch, length, heads, shared, width = _sizes(row, "batch", "seq_len", "heads", "kv_heads", "head_dim")
        attention = ops.attention(batch, length, heads, shared, width, dtype := _DTYPES[row["dtype"]])
        cache = ops.pointwise("clone", (2 * batch * length, shared * width), dtype)
        yield from _timing(row, "fwd_ms", "attention", attention, cache)


def _deepbench_gemm(row: Row) -> Iterator[Timing]:
    is_padded = row["dtype"] == "fp16"  # by its harness, for the tensor cores
    yield from _product(row, "time_ms", [size + -size % 8 * is_padded for size in _sizes(row, *"mnk")])


def _deepbench_conv(row: Row) -> Iterator[Timing]:
    batch, inputs, outputs, *sides = _sizes(row, "batch", "c_in", "c_out", "h", "w", "kernel_h", "kernel_w")
    stride, padding = _sizes(row, "stride_h", "stride_w"), (int(row["pad_h"]), int(row["pad_w"]))
    shapes, dtype = ((batch, inputs, *sides[:2]), (outputs, inputs, *sides[2:])), _DTYPES[row["dtype"]]
    passes = ops.convolution(*shapes, stride, padding, dtype)
    for column, op in zip(("fwd_ms", "dgrad_ms", "wgrad_ms"), passes, strict=True):
        for one in _timing(row, column, "convolutions", op):
            yield one._replace(split=split_of(str(shapes)))


def _neusight_matmul(row: Row) -> Iterator[Timing]:
    yield from _product(row, "time_ms", _sizes(row, *"mnk"), _sizes(row, "batch")[0])


def _neusight_conv(row: Row) -> Iterator[Timing]:
    batch, inputs, outputs, side, window, stride = _sizes(
        row, "batch", "c_in", "c_out", "hw", "kernel", "stride"
    )
    shapes = (batch, inputs, side, side), (outputs, inputs, window, window)
    forward = ops.convolution(*shapes, [stride] * 2, [int(row["pad"])] * 2, _DTYPES[row["dtype"]])[0]
    yield from _timing(row, "time_ms", "convolutions", forward)


def _neusight_vector(row: Row) -> Iterator[Timing]:
    name, shape, dtype = row["op"], tuple(_sizes(row, "rows", "cols")), _DTYPES[row["dtype"]]
    if name in ops.OVER_ROWS:
        yield from _timing(row, "time_ms", "norms and softmax", ops.over_rows(name, shape, dtype)[0])
    else:
        op = ops.pointwise(name, shape, dtype, inputs=1 + (name in ("add", "mul", "div")))
        yield from _timing(row, "time_ms", "pointwise", op)


def _neusight_model_op(row: Row) -> Iterator[Timing]:
    """Only what no other file has: backward passes, dropout, and ops other than products on an H100."""
    name, shape = row["op"].replace("LayerNorm", "layer_norm"), tuple(map(int, row["out_shape"].split("x")))
    if name in ops.OVER_ROWS:
        family, passes = "norms and softmax", ops.over_rows(name, shape, "float32")
    elif name in ("gelu", "tanh"):
        family, passes = "pointwise", [ops.pointwise(name, shape, "float32", inputs) for inputs in (1, 2)]
    elif name == "Dropout" and is_training(row):
        family, passes = "pointwise", [ops.dropout(shape, "float32")]
    else:
        return
    for column, op in zip(("fwd_ms", "bwd_ms"), passes, strict=False):
        for one in _timing(row, column, family, op):
            yield one._replace(split=_MODEL_SPLITS.get(row["source"], TEST))


def _vidur(row: Row) -> Iterator[Timing]:
    tokens, shards, hidden, ffn, heads, shared = _sizes(
        row, "tokens", "tp", "hidden", "ffn", "heads", "kv_heads"
    )
    dtype = _DTYPES[row["dtype"]]
    for column, n, k in (
        ("qkv_proj_ms", (heads + 2 * shared) * hidden // heads // shards, hidden),
        ("out_proj_ms", hidden, hidden // shards),
        ("up_proj_ms", (1 + flag(row, "gated")) * ffn // shards, hidden),
        ("down_proj_ms", hidden, ffn // shards),
    ):
        yield from _product(row, column, [tokens, n, k])
    if row["model"] == "phi-2":  # the others have kernels of their own for these
        norm = ops.over_rows("layer_norm", (tokens, hidden), dtype)[0]
        yield from _timing(row, "norm_ms", "norms and softmax", norm)
        yield from _timing(row, "act_ms", "pointwise", ops.pointwise("gelu", (tokens, ffn // shards), dtype))
        yield from _timing(
            row, "add_ms", "pointwise", *[ops.pointwise("add", (tokens, hidden), dtype, 2)] * 2
        )


def _liger(row: Row) -> Iterator[Timing]:
    name, dtype, family = row["op"], _DTYPES[row["dtype"]], "norms and softmax"
    sizes = {key: int(value) for key, value in (pair.split("=") for pair in row["shape"].split())}
    if name in ops.OVER_ROWS:
        shape = tuple(sizes[key] for key in ("MCH" if name == "group_norm" else "MN"))
        groups = (("group", sizes["C"] // sizes["channels_per_group"]),) if name == "group_norm" else ()
        passes = [op._replace(attributes=groups) for op in ops.over_rows(name, shape, dtype)]
    elif name == "cross_entropy":
        passes = ops.cross_entropy((sizes["B"] * sizes["T"], sizes["V"]), dtype)
    elif name == "embedding":
        lookup = ops.embedding(math.prod(sizes[key] for key in "BT"), (sizes["V"], sizes["D"]), dtype)
        family, passes = "lookups", [lookup]
    else:
        return
    yield from _timing(row, "fwd_ms", family, passes[0])
    if len(passes) > 1 and positive(row["fwd_ms"]) > 0.1:  # else autograd is the limit
        yield from _timing(row, "fwd_bwd_ms", family, *passes)
