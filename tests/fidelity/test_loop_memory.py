"""The peak memory of the loop behind hf_train_memory.csv, and the Pythia that it ran."""

from collections import Counter

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from laplacer.fidelity.predictions import compare_step, traced_steps
from laplacer.fidelity.pythia import Pythia
from laplacer.fidelity.steps import _HUB_MODELS, read_steps

pytestmark = pytest.mark.slow

NAME, SMALL = "pythia-410m-deduped", {"layers": 2, "width": 256, "heads": 4, "vocabulary": 4096}


@pytest.fixture
def peak(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacer.fidelity.pythia._POSITIONS", 128)

    def predicted(batch, length, dtype, attention, **sizes):
        monkeypatch.setitem(_HUB_MODELS, NAME, ("pythia", "", SMALL | sizes))
        (tmp_path / "hf_train_memory.csv").write_text(
            "gpu,model,batch,seq_len,dtype,attention,status,time_s,peak_mem_mb\n"
            f"A100,{NAME},{batch},{length},{dtype},{attention},ok,1,1\n"
        )
        (pair,) = traced_steps(read_steps(tmp_path), None, Counter())
        _, memory = compare_step(*pair)
        return memory.predicted

    return predicted


@pytest.mark.parametrize(("batch", "length"), [(1, 8), (8, 128)], ids=["gradients", "activations"])
def test_the_peak_is_that_of_the_loop_in_plain_pytorch(peak, batch, length):
    model, tracker = Pythia(**SMALL, is_fused=False, dtype=torch.float32), MemTracker()
    tokens, mask = torch.zeros(batch, length, dtype=torch.long), torch.zeros(batch, 1, length, length)
    tracker.track_external(model, mask)
    with tracker:
        for _ in range(2):
            model.zero_grad()
            outputs = model(tokens, mask)
            outputs[0].sum().backward()
            tracker.reset_mod_stats()
    real = tracker.get_tracker_snapshot("peak")[tokens.device]["Total"]
    assert peak(batch, length, "fp32", "eager") == pytest.approx(real, rel=0.03)


def test_a_layer_holds_its_keys_in_float32_for_this_step_and_the_last(peak):
    def bytes_a_token(layers):
        return (
            peak(64, 128, "fp16", "sdpa", layers=layers) - peak(32, 128, "fp16", "sdpa", layers=layers)
        ) / 4096

    # In 16-bit vectors of the model's width. The cached values are a view of all three projections.
    saved, keys, values = 18, 2, 3
    assert (bytes_a_token(2) - bytes_a_token(1)) / (2 * 256) == pytest.approx(
        saved + 2 * keys + values, rel=0.01
    )
