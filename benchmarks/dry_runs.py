"""Dry runs of Llama-3-8B on 64 ranks and of 70B on 1,024, beside their plans."""

import time

from common import table, write_result
from transformers import LlamaConfig

import laplacer as lp
from laplacer.problem.units import format_bytes
from laplacer.runtime.dry_run.comparison import PEAK, TRAFFIC, dry_run
from laplacer.sources.huggingface import from_config
from laplacer.sources.options import Options

KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
JOBS = {  # those sizes, the GPUs, the batch, and the fields that are fixed for each plan
    "Llama-3-8B": (
        (32, 4096, 32, 14336),
        64,
        128,
        [
            {},
            {"data": 64, "zero": 3, "shard_size": 8},
            {"tensor": 4, "pipeline": 1, "zero": 1, "sequence_parallel": False},
            {"data": 32, "pipeline": 2, "schedule": "zero_bubble"},
        ],
    ),
    "Llama-3-70B": (
        (80, 8192, 64, 28672),
        1024,
        1024,
        [
            {},
            {"data": 1024, "zero": 3},
            {"data": 64, "tensor": 8, "pipeline": 2, "schedule": "1f1b", "microbatch_size": 4},
        ],
    ),
}
MOST_TRAFFIC, MOST_MEMORY = 0.02, 0.1


def furthest(figures):
    return max(figures, key=lambda figure: abs(figure.run / (figure.planned or 1) - 1))


def cells(figure):
    difference = "not planned" if figure.difference is None else f"{figure.difference:+.1%}"
    return [format_bytes(figure.run), format_bytes(figure.planned), difference]


def is_within(figure, share):
    return figure.difference is not None and abs(figure.difference) <= share


rows, details = [], []
for name, (sizes, count, batch, strategies) in JOBS.items():
    config = LlamaConfig(**dict(zip(KEYS, sizes, strict=True)), num_key_value_heads=8, vocab_size=128256)
    config.architectures = ["LlamaForCausalLM"]
    example = from_config(config, name, Options(batch, 4096, optimizer="fused_adamw", autocast="bfloat16"))
    graph, cluster = example.graph(), lp.load_cluster(f"{count}xH100")
    for given in strategies:
        plan, start = lp.place(graph, cluster, strategy=lp.Strategy(**given)), time.process_time()
        result = dry_run(example, plan, graph, cluster)
        seconds, fixed = time.process_time() - start, " ".join(f"{k}={v}" for k, v in given.items()) or "auto"
        peak = furthest(stage.memory[PEAK] for stage in result.devices)
        total = furthest(stage.traffic[TRAFFIC] for stage in result.devices)
        kind = furthest(figure for stage in result.devices for figure in stage.traffic.values())
        is_met = is_within(peak, MOST_MEMORY) and is_within(kind, MOST_TRAFFIC)
        figures = [*cells(peak), *cells(total), cells(kind)[-1], "yes" if is_met else "no"]
        rows.append([f"{name} on {count:,}", fixed, *figures, f"{seconds:.0f} s"])
        details.append(
            f"## {name} on {count:,} H100s, {fixed}\n\n`{plan.strategy}`\n\n```text\n{result}\n```"
        )
        print(rows[-1], flush=True)

header = ["job", "fixed", "peak", "planned", "off by", "communicated", "planned", "off by", "worst kind"]
write_result(
    "dry_runs",
    "Dry runs beside their plans",
    "One rank of each stage takes a step on PyTorch's engines, with fake tensors and the fake process group. "
    "Sequences have 4,096 tokens, under bfloat16 autocast and fused AdamW. The batch is 128 for 8B and 1,024 "
    "for 70B. Of a pipeline, the table has the stage that is furthest from its plan. "
    f"The target is {MOST_MEMORY:.0%} for the peak and {MOST_TRAFFIC:.0%} for each kind of collective. "
    "Neither side is a measurement on GPUs.",
    table([*header, "target met", "CPU time"], rows),
    *details,
)
