import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from transformers import GPT2Config, GPT2LMHeadModel

import laplacer as lp

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_own_model_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "own_model.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2
    assert lp.load_graph(f"{EXAMPLES / 'own_model.py'}:build", batch_size=4096).batch_size == 4096


def test_the_hugging_face_example_fits_the_cards_and_matches_the_unplaced_model(tmp_path, capsys):
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=64, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    runpy.run_path(str(EXAMPLES / "hugging_face.py"))["main"](str(tmp_path))
    printed = capsys.readouterr().out
    shares = [int(share) for share in re.findall(r"take (\d+)%", printed)]
    assert max(shares) <= 100 and sum(share > 0 for share in shares) > 1
    assert float(re.search(r"model's by (\S+)", printed)[1]) < 1e-5
    losses, expected = np.array(re.findall(r"loss (\S+), unplaced (\S+)", printed), float).T
    assert losses == pytest.approx(expected, abs=1e-4) and losses[2] < losses[0]
