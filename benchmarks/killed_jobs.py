"""Fine-tune distilgpt2 with examples/finetune.py, kill it twice, and compare it with a plain run."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import table, write_result
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 6, 4, 32
ROOT = Path(__file__).parents[1]
EXAMPLE, TEXT = ROOT / "examples" / "finetune.py", ROOT / "LICENSE"


def copy_without_dropout(folder):
    """Ranks draw other masks than one process does, so their losses could not be compared."""
    source = snapshot_download(MODEL, allow_patterns=["model.safetensors", "*.json", "*.txt"])
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: 0.0 for key in config if "pdrop" in key}))


def plain_run(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(TEXT.read_text(), verbose=False)["input_ids"])
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), {}
    for step in range(1, STEPS + 1):
        starts = torch.randint(
            len(tokens) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step)
        )
        windows = tokens[starts + torch.arange(LENGTH)]
        (loss := model(input_ids=windows, labels=windows).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return model, losses


def run_job(folder, count, strategy, is_time_to_kill):
    """The first rank's log and each rank's exit code. Only the last rank is killed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    meeting |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "WORLD_SIZE": str(count)}
    environment = os.environ | meeting | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    options = {"model": folder / "start", "out": folder, "text": TEXT, "strategy": json.dumps(strategy)}
    options |= {
        "steps": STEPS,
        "save-every": 2,
        "batch-size": BATCH,
        "length": LENGTH,
        "prompt": "The software",
    }
    command, ranks = [sys.executable, EXAMPLE, *(f"--{key}={value}" for key, value in options.items())], []
    try:
        for rank in range(count):
            with (folder / f"{rank}.log").open("w") as log:
                own = environment | {"RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
        while any(rank.poll() is None for rank in ranks):
            if is_time_to_kill((folder / "0.log").read_text()):
                ranks[-1].kill()
            time.sleep(0.02)
    finally:
        for rank in ranks:
            rank.kill()
    return (folder / "0.log").read_text(), [rank.returncode for rank in ranks]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    copy_without_dropout(folder / "start")

    def is_saving(_):
        return len({file.parent for file in folder.glob("checkpoint/tensors-*/*")}) > 1

    jobs = [
        (2, {"data": 2, "zero": 3}, "killed during step 4", lambda log: "step 3: loss" in log),
        (3, {"pipeline": 3}, "killed while it wrote the checkpoint of step 4", is_saving),
        (1, {}, "left to finish", lambda _: False),
    ]
    (plain, expected), outcomes, rows = plain_run(folder / "start"), [], []
    for number, (count, strategy, fate, is_time_to_kill) in enumerate(jobs, 1):
        log, codes = run_job(folder, count, strategy, is_time_to_kill)
        if any(codes) != (number < len(jobs)) or not re.search(r"step \d+: loss", log):
            sys.exit(f"job {number} ended with {codes}:\n{log}")
        resumed = re.search(r"resuming after step (\d+)", log)
        last_words = re.findall(r"LaplacerError: ([^:]*)|(generated: .*)", log)
        fixed = " ".join(f"{key}={value}" for key, value in strategy.items()) or "auto"
        said = f"`{''.join(last_words[-1])}`" if last_words else "nothing"
        outcomes.append([number, count, fixed, resumed[1] if resumed else "", fate, codes, said])
        for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", log):
            own = expected[int(step)]
            rows.append([number, step, loss, f"{own:.5f}", f"{abs(float(loss) - own):.5f}"])
    tuned, start = (AutoModelForCausalLM.from_pretrained(folder / each) for each in ("model", "start"))
    with torch.no_grad():
        ours, theirs, first = (
            torch.nn.utils.parameters_to_vector(m.parameters()) for m in (tuned, plain, start)
        )
        error = ((ours - theirs).norm() / (theirs - first).norm()).item()

write_result(
    "killed_jobs",
    "A fine-tuning job that is killed twice",
    f"{MODEL} with its pretrained weights and without dropout, on {BATCH} windows of {LENGTH} tokens a step. "
    "The ranks are CPU processes over gloo, and save every second step. A kill is SIGKILL to the last rank.",
    table(["job", "ranks", "fixed", "resumed after step", "fate", "exit codes", "first rank said"], outcomes),
    table(["job", "step", "loss", "plain PyTorch's", "difference"], rows),
    f"The final weights differ from the plain run's by {error:.2%} of the distance that training moved them.",
)
