import re
import runpy
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel

import laplacer as lp

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_own_model_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "own_model.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2
    assert lp.load_graph(f"{EXAMPLES / 'own_model.py'}:build", batch_size=4096).batch_size == 4096


def test_the_hugging_face_example_matches_the_unplaced_model(tmp_path, capsys):
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=128, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    runpy.run_path(str(EXAMPLES / "hugging_face.py"))["main"](str(tmp_path))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
