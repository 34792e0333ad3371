"""The seeded architectures that placers are trained on."""

import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

from laplacer import LaplacerError
from laplacer.sources import architectures
from laplacer.sources.architectures import ARCHITECTURES, trace_architecture

pytestmark = pytest.mark.slow

pytest.importorskip("torch")


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_family_ends_in_a_loss(family):
    from laplacer.sources.architectures.task import draw_example

    build = getattr(import_module(f"{architectures.__name__}.{architectures._MODULES[family]}"), family)

    def smallest(draw):
        draw.training, draw.scale = True, 0
        return build(draw)

    example = draw_example(family, smallest)
    loss = example.model(*example.args)
    assert loss.shape == () and loss.requires_grad
    assert len(example.args[0]) % 8 == 0


def test_the_seed_decides_the_graph():
    first, again, other = (trace_architecture("wavenet", seed) for seed in (0, 0, 1))
    assert first.name == "wavenet-0"
    assert list(first.op_types) == list(again.op_types)
    assert np.array_equal(first.flops, again.flops)
    assert not np.array_equal(first.flops, other.flops)


def test_an_unknown_family_is_refused():
    with pytest.raises(LaplacerError, match="Did you mean 'randwire'"):
        trace_architecture("randwired", 0)


def test_listing_the_families_imports_no_torch():
    code = "import sys, laplacer.sources.architectures; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
