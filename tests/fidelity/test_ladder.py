"""The ladder's throughput counts work beside its training steps."""

from collections import Counter

import pytest

from laplacer.fidelity.predictions import compare_step, traced_steps
from laplacer.fidelity.steps import read_steps

ROWS = """gpu,model,batch,seq_len,vocab,dtype,fused_adamw,native_norm_gelu,attention,compiled,tokens_per_s
A100,gpt2,8,1024,50304,bf16,1,1,sdpa,1,100000
A100,gpt2,32,1024,50304,bf16,1,1,sdpa,1,100000
"""


def test_a_prediction_includes_the_evaluations_and_a_loss_that_is_not_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacer.fidelity.ladder._LAYERS", 1)
    (tmp_path / "gpt2_a100_ladder.csv").write_text(ROWS)
    step, larger = read_steps(tmp_path)
    assert (step.evaluations, larger.evaluations) == (2 / 15, 2 / 10)
    bare = step._replace(evaluations=0, has_eager_loss=False)
    steps = [bare, bare._replace(evaluations=1), bare._replace(has_eager_loss=True), step]
    alone, *others = (next(compare_step(*pair)).predicted for pair in traced_steps(steps, None, Counter()))
    forward, loss, both = (seconds - alone for seconds in others)
    assert 0.2 < forward / alone < 0.4
    pass_over_logits = 8 * 1024 * 50304 * 2 / 1555e9
    assert 2 < loss / pass_over_logits < 15
    assert both == pytest.approx(loss + forward * 2 / 15)
