"""A trace follows CUDA's autocast, on a build without CUDA."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from small_models import Function
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import laplacer as lp
from laplacer.sources.tracing import autocast_lists, trace_program
from laplacer.sources.tracing.torch_internals import ops_with_kernel

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def test_the_lists_are_those_of_torchs_header_and_dispatcher():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    on_cuda = ops_with_kernel("AutocastCUDA")
    for macro, own in {
        "LOWER_PRECISION_FP": autocast_lists.LOWER_PRECISION,
        "FP32": autocast_lists.FLOAT32,
        "FP32_SET_OPT_DTYPE": autocast_lists.FLOAT32_RESULT,
        "PROMOTE": autocast_lists.WIDEST,
    }.items():
        body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        listed = {entry.replace(", ", ".") for entry in re.findall(r"_\(([\w, ]+)\)", body)}
        listed = {name for name in listed if "dimname" not in name.lower()}
        assert listed == set(own.split()) & on_cuda - {"norm.Scalar", "norm.ScalarOpt_dim"}
    left_out = {name for name in on_cuda - autocast_lists.POLICY_OF.keys() if "name" not in name.lower()}
    assert left_out == {"cudnn_convolution", "cudnn_convolution_transpose"}


# Of a float32 and a 16-bit matrix. The CPU's autocast gives most of them another dtype.
CALLS = {
    "linear": lambda x, h: functional.linear(x, x),
    "einsum": lambda x, h: torch.einsum("ij,jk", x, h),
    "convolution": lambda x, h: functional.conv1d(x, x.unsqueeze(2), padding="same"),
    "softmax": lambda x, h: h.softmax(-1),
    "softmax with a dtype": lambda x, h: h.softmax(-1, dtype=h.dtype),
    "log softmax": lambda x, h: h.log_softmax(0),
    "layer norm": lambda x, h: functional.layer_norm(h, [4]),
    "group norm": lambda x, h: functional.group_norm(h, 2),
    "rms norm": lambda x, h: functional.rms_norm(h, [4]),
    "power": lambda x, h: h**2,
    "exponential": lambda x, h: 2**h,
    "sum": lambda x, h: h.sum(1, keepdim=True),
    "sum of integers": lambda x, h: h.long().sum(),
    "mean": lambda x, h: h.mean(),
    "cumsum": lambda x, h: h.cumsum(0),
    "norm": lambda x, h: h.norm(dim=1),
    "ATen's norm": lambda x, h: torch.ops.aten.norm.Scalar(h),
    "ATen's norm along": lambda x, h: torch.ops.aten.norm.ScalarOpt_dim(h, 2, [1]),
    "cross-entropy": lambda x, h: functional.cross_entropy(h, h.argmax(1)),
    "squared error": lambda x, h: functional.mse_loss(h, h),
    "upsampling": lambda x, h: functional.interpolate(h.view(1, 1, 4, 4), scale_factor=2.0, mode="bicubic"),
    "padding": lambda x, h: functional.pad(h, (1, 1), "reflect"),
    "widest": lambda x, h: torch.addcmul(h, h, x),
    "widest of 16 bits": lambda x, h: torch.atan2(h, h),
    "float64": lambda x, h: x.double() @ x.double(),
    "gelu": lambda x, h: functional.gelu(h),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_results_have_the_dtypes_that_cudas_own_autocast_gives_fake_cuda_tensors(dtype):
    def calls(x):
        return {name: call(x, x.to(dtype)) for name, call in CALLS.items()}

    with FakeTensorMode(), torch.autocast("cuda", dtype, enabled=False):
        torch.set_autocast_enabled("cuda", True)
        expected = [result.dtype for result in calls(torch.empty(4, 4, device="cuda")).values()]
    _, program = trace_program(Function(calls), torch.zeros(4, 4), None, training=False, autocast=dtype)
    found = [ref.layout.dtype for ref in program.outputs]
    assert dict(zip(CALLS, found, strict=True)) == dict(zip(CALLS, expected, strict=True))
    assert {dtype, FP32} < set(expected)


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=FP32)
    def forward(context, x):
        return x @ x


@pytest.mark.parametrize("device_type", ["cuda", None])
@pytest.mark.parametrize("around", [None, "bfloat16"])
def test_autocast_inside_forward_follows_cudas_rules(device_type, around):
    seen = []

    def forward(x):
        device = device_type or x.device.type
        with torch.autocast(device):
            seen.extend([(product := x @ x).dtype, product.softmax(0).dtype, InFloat32.apply(product).dtype])
            seen.extend([torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")])
            with torch.autocast(device, enabled=False):
                seen.append((x @ x).dtype)
        return x @ x

    model = Function(forward)
    output = trace_program(model, torch.zeros(4, 4), None, training=False, autocast=around)[1].outputs[0]
    lower = BF16 if around else FP16
    assert seen == [lower, FP32, FP32, True, lower, FP32] and output.layout.dtype == (
        BF16 if around else FP32
    )


def test_a_weight_is_cast_once_where_it_is_used_and_its_state_stays_in_float32():
    model = Function(lambda x, a: a(a(x)).sum(), a=nn.Linear(8, 8, bias=False))
    plain, mixed = (lp.trace(model, torch.zeros(2, 8), training=True, autocast=a) for a in (None, "bf16"))
    assert (plain.info["autocast"], mixed.info["autocast"]) == (None, "bfloat16")
    assert mixed.state_bytes.sum() == plain.state_bytes.sum() and mixed.gradient_bytes.sum() == 4 * 64
    (cast,) = np.flatnonzero(mixed.weight_bytes)
    (copy,) = np.flatnonzero(mixed.tensor_producer == cast)
    readers = mixed.read_op[mixed.read_tensor == copy]
    assert mixed.tensor_bytes[copy] == 2 * 64 and mixed.backward[readers].tolist() == [False, False, True]
    assert set(mixed.group_of[readers]) == {mixed.group_of[cast]} and mixed.half[readers].all()


def test_the_callers_autocast_and_other_threads_are_left_alone():
    def on_the_cpu():
        with torch.autocast("cpu"):
            product = torch.ones(2, 2) @ torch.ones(2, 2)
            return product.dtype, product.softmax(0).dtype, torch.is_autocast_enabled("cuda")

    with ThreadPoolExecutor(1) as pool, torch.autocast("cpu"):
        seen = []
        lp.trace(
            Function(lambda x: seen.append(pool.submit(on_the_cpu).result())), torch.ones(2), autocast=FP16
        )
        assert torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == BF16
    assert seen == [on_the_cpu()] == [(BF16, BF16, False)] and not torch.is_autocast_enabled("cpu")


def test_a_loss_that_cuda_refuses_is_refused():
    model = Function(lambda x: functional.binary_cross_entropy(x, x))
    with pytest.raises(lp.LaplacerError, match="binary_cross_entropy_with_logits"):
        lp.trace(model, torch.zeros(2), autocast="float16")
