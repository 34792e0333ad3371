"""The `timm` extra is no part of `dev`, since its torchvision must match the build of torch."""

import pytest

import laplacer as lp

pytest.importorskip("timm", reason='needs timm: pip install ".[timm]"')


def test_an_image_model_in_another_dtype_is_the_shipped_one_at_half_the_bytes():
    shipped, traced = lp.load_graph("resnet50"), lp.load_graph("resnet50", dtype="float16")
    assert traced.op_names == shipped.op_names
    assert traced.flops.sum() == pytest.approx(shipped.flops.sum())
    assert traced.weight_bytes.sum() == pytest.approx(shipped.weight_bytes.sum() / 2, rel=1e-3)
