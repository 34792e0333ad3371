import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from ranks import ENV
from strategy_models import WORDS, Handwritten, build, graph_of, plan_for
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def losses_of(processes, folder, *options):
    launch = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    given = [
        f"--model={folder}/start",
        f"--text={folder}/text",
        f"--out={folder}/out",
        "--length=8",
        "--prompt=3",
    ]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        f"--master-port={free_port()}",
        EXAMPLE,
    ]
    environment = ENV | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, *given, *options], env=environment, timeout=900, capture_output=True, text=True
    )
    assert result.returncode == 0 and "generated: '3 " in result.stdout, result.stdout + result.stderr
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", result.stdout)]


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


UNDER_ACCELERATE = """
import sys, accelerate, torch

accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
model, rows = accelerator.prepare(torch.nn.Linear(3, 1)), torch.arange(6.0).view(2, 3)
accelerator.backward(model(rows[accelerator.process_index]).sum())
found = accelerator.num_processes, accelerator.mixed_precision, model.module.weight.grad.tolist()
accelerator.print("found", *found)
"""


def test_accelerate_launches_a_plans_config(tmp_path):
    plan = plan_for(Handwritten, graph=graph_of(Handwritten, autocast="bfloat16"), data=2)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(plan.to_accelerate_config()))
    (tmp_path / "script.py").write_text(UNDER_ACCELERATE)
    launch = [
        "--config_file=config.yaml",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *launch, "script.py"],
        env=ENV | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=tmp_path,
        timeout=600,
        capture_output=True,
        text=True,
    )
    assert "found 2 bf16 [[1.5, 2.5, 3.5]]" in result.stdout, result.stdout + result.stderr
