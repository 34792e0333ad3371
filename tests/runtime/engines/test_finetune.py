import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import ENV
from strategy_models import WORDS, build
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune.py"


def losses_of(processes, folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    given = [
        f"--model={folder}/start",
        f"--text={folder}/text",
        f"--out={folder}/out",
        "--length=8",
        "--prompt=3",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, f"--master-port={port}", EXAMPLE]
    environment = ENV | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, *given, *options], env=environment, timeout=900, capture_output=True, text=True
    )
    assert result.returncode == 0 and "generated: '3 " in result.stdout, result.stdout + result.stderr
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", result.stdout)]


@pytest.mark.slow  # four interpreters import torch
def test_the_example_follows_plain_training_and_resumes_on_fewer_processes(tmp_path):
    (plain := build("llama")).save_pretrained(tmp_path / "start")
    words = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text(" ".join(map(str, range(WORDS))))
    losses = losses_of(2, tmp_path, "--steps=2") + losses_of(1, tmp_path, "--steps=4")

    optimizer, expected = torch.optim.AdamW(plain.parameters(), lr=1e-4), []
    for step in range(1, 5):
        tokens = torch.randint(
            WORDS - 8, (4, 1), generator=torch.Generator().manual_seed(step)
        ) + torch.arange(8)
        (loss := plain(input_ids=tokens, labels=tokens).loss).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-4)
