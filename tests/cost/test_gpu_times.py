"""Op times from sizes: what must hold on any GPU, whatever the coefficients."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import laplacer as lp
from laplacer.cost import op_times as op_times_module
from laplacer.cost.gpu import optimizer_seconds, typical_error
from laplacer.cost.gpu.coefficients import OF_A_GPU, coefficients_for
from laplacer.cost.op_times import op_times
from laplacer.fidelity import example_ops as ops
from laplacer.fidelity.example_ops import seconds_of
from laplacer.problem.hardware import KINDS
from laplacer.problem.op_sizes import OpSizes
from laplacer.sources.options import OPTIMIZER_COPIES

OWN_GPU = {"kind": "mine", "memory": 2**36, "flops": 4e13, "half_flops": 2e14, "memory_bandwidth": 1e12}


def gpu(kind="A100", **keys):
    return lp.Cluster([{"kind": kind, **keys}])


def times(graph, cluster=None):
    return op_times(graph, cluster or gpu()).on(np.zeros(1, int))


def with_info(graph, **info):
    return replace(graph, info={**graph.info, **info})


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum()


def traced(layers, *shape, **options):
    return lp.trace(Summed(*layers).to("meta"), (torch.empty(shape, device="meta"),), **options)


def mlp(batch=4096, **options):
    return traced([nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 2048)], batch, 2048, **options)


def random_ops(dtype):
    rng = np.random.default_rng(0)
    for batch, m, n, k in np.exp2(rng.uniform(0, [6, 14, 14, 14], (40, 4))).astype(int).tolist():
        yield ops.product(batch, m, n, k, dtype)
        yield ops.attention(batch, m, 8, 2, 64, dtype)
        yield from ops.convolution((batch, n, 14, 14), (k, n, 3, 3), (1, 1), (1, 1), dtype)
        yield from (op for name in ops.OVER_ROWS for op in ops.over_rows(name, (batch, m, n), dtype))
        yield ops.pointwise("add", (m, n), dtype, inputs=2)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_no_op_beats_a_peak_on_any_gpu(dtype):
    sizes = list(random_ops(dtype))
    flops, nbytes = np.array([(op.flops, op.bytes_moved) for op in sizes]).T
    # One gradient of a convolution needs only the shape of the operand that it belongs to.
    nbytes -= [op.results[0].nbytes * (op.op_type == "convolution_backward") for op in sizes]
    for cluster in (lp.Cluster([OWN_GPU]), *map(gpu, KINDS)):
        sheet = cluster.devices[0].datasheet
        least = np.maximum(flops / sheet.peak_flops[dtype], nbytes / sheet.memory_bandwidth)
        assert (seconds_of(sizes, cluster) >= least * (1 - 1e-9)).all(), cluster.devices[0].kind


@pytest.mark.parametrize("cluster", [gpu("H100"), gpu("V100"), gpu(**OWN_GPU, launch_overhead=5e-6)])
def test_a_large_product_nears_the_peak_and_small_or_thin_ones_do_not(cluster):
    sizes = [ops.product(1, *mnk, "float16") for mnk in ((8192,) * 3, (256,) * 3, (8192, 8192, 16))]
    rates = np.array([op.flops for op in sizes]) / seconds_of(sizes, cluster)
    large, small, thin = rates / cluster.devices[0].half_flops
    assert large > 0.6 and small < 0.2 and thin < 0.2


def test_one_tile_more_than_a_wave_and_misaligned_rows_cost_extra():
    shapes = (108 * 128, 128, 8192), (109 * 128, 128, 8192), (8192, 50304, 768), (8192, 50257, 768)
    full, over, aligned, odd = seconds_of([ops.product(1, *mnk, "bfloat16") for mnk in shapes], gpu())
    assert over > 1.05 * full and odd > 1.3 * aligned


def test_each_dtype_runs_at_its_own_rate():
    sizes = [
        ops.product(1, 4096, 4096, 4096, dtype) for dtype in ("float16", "bfloat16", "float32", "float64")
    ]
    half, brain, single, double = seconds_of(sizes, gpu("T4"))
    assert brain > 3 * half and double > 10 * single
    assert len(set(seconds_of(sizes[:2], gpu("A100")))) == 1


def test_tf32_is_on_for_convolutions_and_off_for_products_unless_the_graph_says():
    convolution = traced([nn.Conv2d(256, 256, 3)], 64, 256, 56, 56)
    for graph, default in ((convolution, True), (mlp(), False)):
        total = {tf32: times(with_info(graph, tf32=tf32)).sum() for tf32 in (None, True, False)}
        assert total[None] == total[default] and total[False] > 2 * total[True]
        assert np.array_equal(*(times(with_info(graph, tf32=on), gpu("V100")) for on in (True, False)))


def test_a_depthwise_convolution_is_bound_by_memory_and_not_by_padded_tiles():
    graph = traced([nn.Conv2d(256, 256, 3, groups=256, bias=False)], 256, 256, 56, 56, autocast="float16")
    op = graph.op_types.index("convolution")
    assert 1 < times(graph)[op] / (graph.bytes_moved[op] / KINDS["A100"].memory_bandwidth) < 8


def test_causal_attention_skips_about_half_and_a_mask_rules_out_flash():
    causal = ops.attention(8, 4096, 16, 16, 128, "bfloat16")
    full = causal._replace(attributes=(), flops=2 * causal.flops)
    mask = ops.tensor((8, 1, 4096, 4096), "bfloat16")._replace(name="attn_mask")
    seconds = seconds_of([causal, full, full._replace(operands=(*full.operands, mask))], gpu())
    assert 0.45 < seconds[0] / seconds[1] < 0.6 and seconds[2] > 1.1 * seconds[1]


def test_a_part_of_the_batch_takes_as_long_as_a_trace_of_that_size():
    whole, small = mlp(4096, autocast="bfloat16"), mlp(64, autocast="bfloat16")
    part = times(whole.split_batch(64))[: whole.num_ops]
    assert part == pytest.approx(times(small)) and part.sum() > 3 * times(whole).sum() / 64
    assert times(replace(whole, replicas=16).split_batch(4))[: whole.num_ops] == pytest.approx(part)


def test_later_microbatches_add_to_the_gradients():
    whole, half = mlp(128, training=True), mlp(64, training=True)
    added = times(whole.split_batch(2)).sum() - 2 * times(half).sum()
    assert added == pytest.approx(3 * whole.gradient_bytes.sum() / KINDS["A100"].memory_bandwidth, rel=0.3)


def test_changed_flops_scale_an_op_and_measured_times_win():
    graph, cluster = mlp(), gpu(launch_overhead=0)
    doubled = replace(graph, flops=2 * graph.flops, bytes_moved=2 * graph.bytes_moved)
    assert times(doubled, cluster) == pytest.approx(2 * times(graph, cluster))
    measured = replace(graph, kind_seconds={"A100": np.full(graph.num_ops, 0.5)})
    assert set(times(measured)) == {0.5}
    assert np.array_equal(times(measured, gpu("H100")), times(graph, gpu("H100")))


def test_ops_without_sizes_get_fitted_efficiencies_on_a_known_kind_and_the_roofline_elsewhere():
    graph = mlp(training=True, autocast="bfloat16")
    bare = replace(graph, op_sizes=(), sizes_of=np.full(graph.num_ops, -1))
    assert times(bare).sum() == pytest.approx(times(graph).sum(), rel=0.25)
    roofline = np.maximum(bare.flops / np.where(bare.half, 2e14, 4e13), bare.bytes_moved / 1e12)
    own = lp.Cluster([OWN_GPU | {"launch_overhead": 1e-5}])
    assert times(bare, own) == pytest.approx(roofline + 1e-5 * (roofline > 0))
    assert times(graph, lp.Cluster([OWN_GPU | {"kind": "cpu"}])) == pytest.approx(roofline)


@pytest.mark.parametrize(
    "op_type", ["mm", "convolution_backward", "attention", "_grouped_mm", "_softmax", "new"]
)
@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (3, 5, 2)])
def test_sizes_that_do_not_suit_their_op_still_get_a_time(op_type, shape):
    op = OpSizes(
        op_type, (ops.tensor(shape, "float32"),), (ops.tensor((9,), "float32"),), (("dim", "x"),), 1e6
    )
    assert 1e6 / 19.5e12 < seconds_of([op], gpu())[0] < 1e-4


def test_onnx_names_cost_as_pytorchs_do():
    product = ops.product(1, 4096, 512, 1024, "float32")
    convolution = ops.convolution((8, 64, 56, 56), (128, 64, 3, 3), (2, 2), (1, 1), "float32")[0]
    flipped = product.operands[0], ops.tensor((512, 1024), "float32")
    gemm = product._replace(op_type="Gemm", operands=flipped, attributes=(("transB", 1),))
    conv = convolution._replace(op_type="Conv", attributes=(("strides", (2, 2)),))
    assert seconds_of([gemm, conv], gpu()) == pytest.approx(seconds_of([product, convolution], gpu()))


class Chain(nn.Module):
    def forward(self, x):
        return (x * 2 + 1).tanh() * x


def test_a_compiled_chain_takes_about_one_pass_and_products_are_unchanged():
    graph = traced([nn.Linear(4096, 4096), Chain(), nn.Linear(4096, 4096)], 8192, 4096)
    eager, fused = times(graph), times(with_info(graph, compiled=True))
    in_chain, is_product = (np.isin(graph.op_types, names) for names in (["mul", "add", "tanh"], ["addmm"]))
    one_pass = eager[graph.op_types.index("tanh")]
    assert eager[in_chain].sum() > 4 * one_pass and fused[in_chain].sum() == pytest.approx(one_pass, rel=0.3)
    assert np.array_equal(eager[is_product], fused[is_product])


class AroundAProduct(nn.Linear):
    def forward(self, x):
        return (y := x.relu()) + super().forward(y)


def test_ops_with_a_product_between_them_are_not_fused():
    graph = traced([AroundAProduct(4096, 4096)], 8192, 4096)
    relu, add = map(graph.op_types.index, ("relu", "add"))
    moved = times(with_info(graph, compiled=True)) * KINDS["A100"].memory_bandwidth
    assert moved[relu] > graph.bytes_moved[relu] and moved[add] > graph.bytes_moved[add] * 2 / 3


def test_many_speeds_share_a_column_and_lose_nothing(monkeypatch):
    graph = mlp(training=True).split_batch(4)
    cluster = lp.Cluster([{"kind": "H100", "speed": 1 + d / 9} for d in range(12)], {"bandwidth": 1e10})
    shared = op_times(graph, cluster)
    monkeypatch.setattr(op_times_module, "_MOST_COLUMNS", 100)
    assert shared.seconds.shape[1] == 1
    assert shared.totals() == pytest.approx(op_times(graph, cluster).totals())


def test_costing_needs_no_torch():
    code = (
        "import sys, laplacer as lp; from laplacer.cost import host_times, op_times;"
        "problem = lp.load_graph('bert', compiled=True), lp.load_cluster('2xH100');"
        "op_times.op_times(*problem), host_times.issue_seconds(*problem); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_update_is_bound_by_the_passes_that_its_optimizer_makes():
    device, one_pass = gpu().devices[0], 1e9 / KINDS["A100"].memory_bandwidth
    passes = {name: optimizer_seconds(device, name, 1e9, 100) / one_pass for name in OPTIMIZER_COPIES}
    assert 3 < passes["sgd"] < 4 and passes["momentum"] < passes["adam"] < passes["adamw"] < 26
    assert 7 < passes["fused_adam"] < 9
    assert optimizer_seconds(device, "adam", 1e4, 1000) > 1e-3  # the host visits each tensor
    assert optimizer_seconds(lp.Cluster([{"kind": "x", "memory": 1e9}]).devices[0], "adam", 1e9, 1) == 0


def test_only_a_measured_kind_at_its_own_rates_has_a_typical_error():
    assert 0 < typical_error(gpu("H100").devices[0]) < 0.3
    for cluster in (gpu("MI300X"), gpu("H100", flops=1e13), lp.Cluster([OWN_GPU])):
        assert typical_error(cluster.devices[0]) is None


@pytest.mark.parametrize(
    ("kind", "autocast", "is_noted"),
    [
        ("V100", "bfloat16", True),
        ("T4", "bfloat16", True),
        ("T4", "float16", False),
        ("L4", "bfloat16", False),
    ],
)
def test_the_summary_names_gpus_without_bfloat16(kind, autocast, is_noted):
    graph = lp.load_graph("vgg16")
    plan = lp.place(replace(graph, info={**graph.info, "autocast": autocast}), gpu(kind), "single")
    assert (f"{kind}: no bfloat16 units" in str(plan)) == is_noted


def test_only_a_known_gpu_that_was_not_measured_goes_by_its_power_limit():
    def factors(sheet, watts):
        fit = coefficients_for(replace(sheet, watts=watts), ["product"])
        return {name: fit[name] for name in OF_A_GPU}

    for kind in ("A6000", "RTX3080Ti-Laptop"):
        assert factors(KINDS[kind], 70)["power"] > factors(KINDS[kind], 700)["power"]
    for sheet in (KINDS["A100"], KINDS["H100-PCIe"], lp.Cluster([OWN_GPU]).devices[0].datasheet):
        assert factors(sheet, 70) == factors(sheet, 700)
