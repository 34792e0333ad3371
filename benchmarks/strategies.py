"""Plan large jobs from a config alone, each in a new process, and show the plans and what they took."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import table, write_result

import laplacer as lp

KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
MODELS = {  # those sizes, and the vocabulary
    "llama-3-8b": (32, 4096, 32, 8, 14336, 128256),
    "llama-3-70b": (80, 8192, 64, 8, 28672, 128256),
    "llama-2-7b": (32, 4096, 32, 32, 11008, 32000),
}
BOX = "devices: [{kind: RTX4090}, {kind: RTX3080Ti-Laptop 12GB}]\nlink: {bandwidth: 12 GB/s}\n"
MIXED, LORA = "autocast=bfloat16 optimizer=fused_adamw", "dtype=bfloat16 lora_rank=16 lora_targets=all-linear"
JOBS = {
    "8B on 8 × H100": f"graph=hf:llama-3-8b cluster=8xH100 batch_size=64 sequence_length=4096 {MIXED}",
    "70B on 1,024 × H100": (
        f"graph=hf:llama-3-70b cluster=1024xH100 batch_size=1024 sequence_length=4096 {MIXED}"
    ),
    "Fine-tuning 8B on 4 × A100-40GB": (
        f"graph=hf:llama-3-8b cluster=4xA100-40GB batch_size=32 sequence_length=2048 {MIXED}"
    ),
    "LoRA on 2 × RTX 4090": (
        f"graph=hf:llama-3-8b cluster=2xRTX4090 batch_size=16 sequence_length=2048 {LORA}"
    ),
    "Serving 70B on 8 × L40S": (
        "graph=hf:llama-3-70b cluster=8xL40S batch_size=32 sequence_length=1024 dtype=bfloat16 new_tokens=256"
    ),
    "Pretraining 7B on 64 × H100": (
        f"graph=hf:llama-2-7b cluster=64xH100 batch_size=1024 sequence_length=4096 {MIXED} compiled=true"
    ),
    "A 24 GB and a 12 GB card": (
        f"graph=hf:llama-3-8b cluster=box.yaml batch_size=16 sequence_length=1024 {LORA}"
    ),
}


def measured(arguments):
    """The wall time and the peak memory of a new Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("box.yaml").write_text(BOX)
    for name, sizes in MODELS.items():
        config = dict(zip((*KEYS, "vocab_size"), sizes, strict=True))
        config |= {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "max_position_embeddings": 8192,
        }
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
    measured(["-m", "laplacer", "place", "graph=gpt2", "cluster=2xH100", "strategy=auto"])  # it compiles once
    imports, _ = measured(["-c", "import torch"])
    rows, plans = [], []
    for title, keys in JOBS.items():
        seconds, nbytes = measured(["-m", "laplacer", "place", *keys.split(), "strategy=auto", "out=out"])
        plan = lp.load_plan("out/plan.json")
        effort = f"{seconds:.1f} s", f"{seconds / imports:.1f}", f"{plan.search_seconds:.1f} s"
        rows.append([title, *effort, plan.evaluations, f"{nbytes / 1e9:.2f} GB"])
        plans.append(f"## {title}\n\n```\nlaplacer place {keys} strategy=auto\n```\n\n```text\n{plan}\n```")

write_result(
    "strategies",
    "Planning large jobs",
    "The whole command is timed: imports, tracing, the search and the report. Each model is a folder with "
    "only a config.json, which the script writes. The plans' times are simulated.",
    table(
        ["job", "whole command", "÷ `import torch`", "search", "strategies simulated", "peak memory"], rows
    ),
    *plans,
)
