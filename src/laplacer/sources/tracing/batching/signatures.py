"""Which dimensions of an op's operands and results go together, written as an einsum would be."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from laplacer.problem.earlier_plans import RECURRENT
from laplacer.sources.tracing.program import ACCUMULATE, Op, Ref

Shape = tuple[int, ...]
Labels = Sequence[Hashable]  # one for each dimension; a dimension past their end, or `None`, has no label


@dataclass
class Signature:
    """Dimensions with one label run together, and the op treats each position along them on its own.

    A result that lacks a label is a sum over it. That holds for no label in `mixed` or `indexed`.
    """

    operands: Sequence[Labels]  # in the order of `Op.refs`
    results: Sequence[Labels]
    mixed: set[Hashable] = field(default_factory=set)
    indexed: dict[Hashable, Ref] = field(default_factory=dict)  # with the tensor that holds the positions
    ranges: list[Ref] = field(default_factory=list)  # indices that only count through a dimension
    spacing: dict[Hashable, int] = field(default_factory=dict)  # the result's entries for each operand's


class _Call:
    """An op's arguments by name, and the shapes of its tensors."""

    def __init__(self, op: Op) -> None:
        self.op, self.named = op, op.arguments()
        self.operands = [
            (name, item.layout.shape)
            for name, value in self.named.items()
            for item in (value if isinstance(value, list | tuple) else (value,))
            if isinstance(item, Ref)
        ]
        self.results = [value.layout.shape if value else () for value in op.results]
        self.rank = len(self.operands[0][1]) if self.operands else 0

    def dims(self) -> set[Any]:
        """The dimensions that the op works along. If it names none, that is all of them."""
        given = self.named.get("dim", self.named.get("dims"))
        dims = [given] if isinstance(given, int) else given or range(self.rank)
        return {dim % max(self.rank, 1) for dim in dims}

    def by_name(self, usual: Labels, /, **others: Labels) -> list[Labels]:
        return [others.get(name, usual) for name, _ in self.operands]


def signature(op: Op) -> Signature | None:
    """The op's signature, or `None` if it has no rule."""
    kind, tags = op.kind.removesuffix("_"), getattr(op.function, "tags", ())
    if torch.Tag.pointwise in tags or (kind in ("max", "min") and "other" in op.arguments()):
        return _elementwise(_Call(op))
    if op.routes and kind in _ROUTING:
        return _ROUTING[kind](_Call(op))
    if "layer" in op.kwargs and kind.removesuffix("_backward") in RECURRENT:
        return _recurrent(op)
    rule = _RULES.get(kind) or next((rule for part, rule in _SPATIAL.items() if part in kind), None)
    if rule is None or "out" in op.kwargs or getattr(op.function, "namespace", "aten") != "aten":
        return None
    return rule(_Call(op))


def _broadcast(shape: Shape, labels: Labels | None = None) -> Labels:
    """Labels that are aligned from the right. A dimension of size 1 is repeated, so it has no label."""
    dims = enumerate(shape, -len(shape))
    return [None if size == 1 else dim if labels is None else labels[dim] for dim, size in dims]


def _elementwise(call: _Call) -> Signature:
    return Signature([_broadcast(shape) for _, shape in call.operands], list(map(_broadcast, call.results)))


def _along(call: _Call) -> Signature:
    """Tensors of one rank, whose entries meet along some dimensions, as in a softmax."""
    dims = range(call.rank)
    return Signature(call.by_name(dims), [dims] * len(call.results), call.dims())


def _reduction(call: _Call, is_sum: bool = False) -> Signature:
    dims, reduced = range(call.rank), call.dims()
    kept = [None if dim in reduced else dim for dim in dims]
    result = kept if call.named.get("keepdim") else [dim for dim in kept if dim is not None]
    return Signature(call.by_name(dims), [result] * len(call.results), set() if is_sum else reduced)


def _product(call: _Call, equation: str) -> Signature:
    *factors, result = equation.split(" ")
    added = [_broadcast(shape, result) for _, shape in call.operands[: -len(factors)]]
    return Signature([*added, *factors], [result])


def _leading(call: _Call, count: int) -> Signature:
    """Only the first `count` dimensions are independent. Weights and their gradients have none of them."""
    dims, is_backward = range(count), "backward" in call.op.kind
    results = [() if is_backward and index else dims for index in range(len(call.results))]
    return Signature(call.by_name(dims, weight=(), bias=()), results)


def _first(call: _Call) -> Signature:
    return _leading(call, 1)


def _grid_sampler(call: _Call) -> Signature:
    return Signature(call.by_name([0]), [[0]] * len(call.results))


def _looked_up(call: _Call) -> Signature:
    """Each entry of the first tensor is looked for in the second."""
    dims = range(call.rank)
    return Signature(call.by_name(dims, boundaries=(), test_elements=()), [dims])


def _all_but_last(call: _Call, count: int) -> Signature:
    return _leading(call, call.rank - count)


def _spatial(call: _Call) -> Signature:
    """Pooling, padding and resampling work on as many last dimensions as their names say."""
    count = next(count for count in (3, 2, 1) if f"{count}d" in call.op.kind or count == 1)
    return _all_but_last(call, count)


def _layer_norm(call: _Call) -> Signature:
    return _all_but_last(call, len(call.named["normalized_shape"]))


def _batch_norm(call: _Call) -> Signature:
    """Its statistics are left to the caller. Instance norm comes here too, with the batch in the channels."""
    dims = range(call.rank)
    operands = [dims if len(shape) > 1 else [1] for _, shape in call.operands]
    empty = [shape == (0,) for shape in (*(shape for _, shape in call.operands), *call.results)]
    labels = [
        () if is_empty else own for is_empty, own in zip(empty, [*operands, dims, [1], [1]], strict=False)
    ]
    return Signature(labels[: len(operands)], labels[len(operands) :])


def _attention(call: _Call) -> Signature:
    """The backward op takes a gradient, then the forward op's arguments, then its results."""
    is_backward = "backward" in call.op.kind
    queries, keys, _, mask = call.op.args[is_backward : is_backward + 4]
    heads = "heads" if queries.layout.shape[1] == keys.layout.shape[1] else None
    query, key = ["batch", heads, "queries"], ["batch", heads, "keys"]
    inputs = [query, key, key, *([_broadcast(mask.layout.shape, [*query, "keys"])] if mask else [])]
    if is_backward:
        return Signature([query, *inputs, query, query], inputs, {"queries", "keys"})
    return Signature(inputs, [query, query], {"queries", "keys"})


def _recurrent(op: Op) -> Signature:
    """The backward op takes the results' gradients, the forward op's inputs, its output and its reserve."""
    layer, sequence = op.kwargs["layer"], ["steps", "batch"]
    made: list[Labels] = [sequence, *[[None, "batch"]] * layer.states]
    inputs = [*made, *[()] * (len(layer.trained) - len(made))]
    if "backward" not in op.kind:
        return Signature(inputs, [*made, sequence], {"steps"})
    gradients = [labels for labels, given in zip(made, op.args[0], strict=True) if given]
    return Signature([*gradients, *inputs, sequence, sequence], inputs, {"steps"})


def _nll_loss(call: _Call) -> Signature:
    scores = (
        ["rows", "classes", "height", "width"] if len(call.named["self"].layout.shape) > 1 else ["classes"]
    )
    rows = [label for label in scores if label != "classes"]
    losses = () if call.named["reduction"] else rows
    operands = call.by_name((), self=scores, target=rows, weight=["classes"], grad_output=losses)
    results = [scores] if "backward" in call.op.kind else [losses, ()]
    return Signature(operands, results, indexed={"classes": call.named["target"]})


def _embedding(call: _Call) -> Signature:
    indices, table = range(len(call.named["indices"].layout.shape)), ["rows", "width"]
    looked_up = [*indices, "width"]
    return Signature(
        call.by_name(looked_up, weight=table, indices=indices),
        [table if "backward" in call.op.kind else looked_up],
        set(indices) if call.named["scale_grad_by_freq"] else set(),
        {"rows": call.named["indices"]},
    )


def _embedding_bag(call: _Call) -> Signature:
    """Each bag's offset counts through the indices of all the bags before it."""
    operands, offsets = call.by_name(["indices"], weight=(), offsets=["bags"]), call.named["offsets"]
    return Signature(operands, [["bags"], (), (), ()], indexed={"indices": offsets, "bags": offsets})


def _indexed_along(call: _Call) -> Signature:
    """`gather`, `index_select` and the ops that write back: one dimension of `self` is picked from."""
    kind, dims = call.op.kind.removesuffix("_"), list(range(max(call.rank, 1)))
    (dim,) = call.dims()
    picked = ["picked" if each == dim else each for each in dims]
    index = ["picked"] if kind.startswith("index") else picked
    reads = kind in ("gather", "index_select")
    mixed: set[Hashable] = set() if reads or kind.endswith("_add") else {"picked"}
    operands = call.by_name(picked, self=dims, index=index)
    return Signature(operands, [picked if reads else dims], mixed, {dim: call.named["index"]})


def _indexing(call: _Call) -> Signature | None:
    """`x[indices]`, and `x[indices] = values`."""
    shape = call.named["self"].layout.shape
    own: list[Hashable] = list(range(call.rank))
    given = {dim: index for dim, index in enumerate(call.named["indices"]) if index}
    if any(index.layout.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return _masked_write(call, given)
    indexed, ranges = {}, []
    for dim, index in given.items():
        if _is_range(index, shape[dim]):  # as in `x[arange(len(x)), columns]`
            own[dim] = next(label for label in _broadcast(index.layout.shape) if label)
            ranges.append(index)
        else:
            indexed[own[dim]] = index
    picked = range(-max(len(index.layout.shape) for index in given.values()), 0)
    rest = [label for dim, label in enumerate(own) if dim not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    selected = [*rest[:at], *picked, *rest[at:]]
    operands = [own, *(_broadcast(index.layout.shape) for index in given.values())]
    if "values" not in call.named:
        return Signature(operands, [selected], set(), indexed, ranges)
    values = call.named["values"].layout.shape
    if len(values) > len(selected):
        return None
    overwritten = set() if call.named["accumulate"] else set(picked) - set(own)
    return Signature([*operands, _broadcast(values, selected)], [own], {*overwritten}, indexed, ranges)


def _masked_write(call: _Call, given: dict[int, Ref]) -> Signature | None:
    """`x[mask] = value`, with one value for all the entries."""
    (start, mask), dims = next(iter(given.items())), range(call.rank)
    end, values = start + len(mask.layout.shape), call.named.get("values")
    if len(given) > 1 or values is None or len(values.layout.shape) > call.rank - end:
        return None
    return Signature([dims, dims[start:end], _broadcast(values.layout.shape, dims)], [dims])


def _is_range(index: Ref, size: int) -> bool:
    maker = index.value.producer
    if maker is None or maker.kind != "arange" or size < 2:
        return False
    named, shape = maker.arguments(), index.layout.shape
    is_whole = index.value.layout.numel == index.layout.numel == size == max(shape, default=0)
    is_dense = is_whole and index.layout.stride[shape.index(size)] == 1
    return is_dense and (named.get("start", 0), named.get("step", 1)) == (0, 1)


def _cat(call: _Call) -> Signature:
    """Along the joined dimension, the batch must lie in each tensor a whole number of times."""
    dims = range(max(map(len, (*call.results, *(shape for _, shape in call.operands)))))
    return Signature([() if shape == (0,) else dims for _, shape in call.operands], [dims])


def _slice_backward(call: _Call) -> Signature:
    dims, (dim,) = range(call.rank), call.dims()
    return Signature([dims], [dims], spacing={dim: call.named["step"]})


def _new_dim(call: _Call) -> Signature:
    result: list[Hashable] = list(range(call.rank))
    result.insert(call.named["dim"] % (call.rank + 1), None)
    return Signature(call.by_name(range(call.rank)), [result])


def _repeat(call: _Call) -> Signature:
    dims = range(len(call.named["repeats"]))
    return Signature([dims[len(dims) - call.rank :]], [dims])


def _constant_pad(call: _Call) -> Signature:
    dims, pad = range(call.rank), call.named["pad"]
    return Signature([dims], [dims], {dims[-1 - end // 2] for end, amount in enumerate(pad) if amount})


def _unfold_backward(call: _Call) -> Signature:
    dims = range(call.rank - 1)
    return Signature([dims], [dims], {call.named["dim"] % max(len(dims), 1)})


def _grouped_product(call: _Call) -> Signature:
    """Two matrices give a weight's gradient. Else each row of the first meets its own expert's matrix."""
    if len(call.operands[1][1]) == 2:
        return Signature([[None, "rows"], ["rows"], ()], [()])
    return Signature([["rows"], (), (), ["rows"]][: len(call.operands)], [["rows"], ()][: len(call.results)])


def _each(kinds: str, rule: Callable[..., Signature | None], **options: Any) -> dict[str, Any]:
    return dict.fromkeys(kinds.split(), partial(rule, **options))


_WITH_BACKWARD = (
    "elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logit mish softplus "
    "softshrink _prelu_kernel native_dropout mse_loss huber_loss smooth_l1_loss soft_margin_loss "
    "binary_cross_entropy"
)
_RULES: dict[str, Callable[[_Call], Signature | None]] = {
    **_each(f"{_WITH_BACKWARD} {_WITH_BACKWARD.replace(' ', '_backward ')}_backward", _elementwise),
    **_each(
        f"{ACCUMULATE} item clone _to_copy copy fill zero masked_fill where floor_divide rsub celu threshold "
        "log_sigmoid_forward binary_cross_entropy_with_logits complex polar _conj abs sign lerp bernoulli "
        "normal uniform exponential random arange scalar_tensor empty empty_strided zeros ones full rand "
        "randn randint empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros "
        "new_empty_strided new_ones new_full",
        _elementwise,
    ),
    **_each(
        "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum "
        "cumprod cummax cummin logcumsumexp sort topk flip roll glu glu_backward unsafe_split "
        "unsafe_split_with_sizes _fft_r2c _fft_c2r _fft_c2c",
        _along,
    ),
    **_each("sum mean", _reduction, is_sum=True),
    **_each(
        "max min amax amin aminmax argmax argmin any all prod var std var_mean std_mean logsumexp norm "
        "linalg_vector_norm median kthvalue count_nonzero nansum",
        _reduction,
    ),
    **_each("mm addmm", _product, equation="ik kj ij"),
    **_each("bmm baddbmm", _product, equation="bik bkj bij"),
    **_each("mv addmv", _product, equation="ik k i"),
    **_each("dot", _product, equation="k k "),
    **_each(
        "convolution convolution_backward native_group_norm native_group_norm_backward channel_shuffle",
        _first,
    ),
    **_each(
        "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward", _grid_sampler
    ),
    **_each("bucketize isin", _looked_up),
    **_each("view_as_complex", _all_but_last, count=1),
    **_each("view_as_real", _all_but_last, count=0),
    **_each("tril triu col2im", _all_but_last, count=2),
    **_each("pixel_shuffle pixel_unshuffle im2col", _all_but_last, count=3),
    **_each("native_layer_norm native_layer_norm_backward", _layer_norm),
    **_each("_fused_rms_norm _fused_rms_norm_backward", _layer_norm),
    **_each("native_batch_norm native_batch_norm_backward", _batch_norm),
    **_each("attention attention_backward", _attention),
    **_each("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward", _nll_loss),
    **_each("embedding embedding_dense_backward", _embedding),
    **_each(
        "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill",
        _indexed_along,
    ),
    **_each("index _unsafe_index index_put _index_put_impl _unsafe_index_put", _indexing),
    "cat": _cat,
    "slice_backward": _slice_backward,
    **_each("stack select_backward", _new_dim),
    **_each("_embedding_bag _embedding_bag_forward_only", _embedding_bag),
    "repeat": _repeat,
    "constant_pad_nd": _constant_pad,
    "unfold_backward": _unfold_backward,
}
_ROUTING: dict[str, Callable[[_Call], Signature]] = {
    **_each("_grouped_mm grouped_mm_fallback grouped_mm_fallback_backward", _grouped_product),
    **_each("histc", _leading, count=0),
}
_SPATIAL = dict.fromkeys(
    ("avg_pool", "max_pool", "max_unpool", "upsample_", "reflection_pad", "replication_pad"), _spatial
)
