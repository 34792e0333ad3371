"""Fine-tune a Hugging Face language model under a strategy: plan, train, save, resume and generate.

torchrun --nproc-per-node 2 examples/finetune.py [--model ID_OR_FOLDER] [--text FILE]   (needs the `hf` extra)

Each process takes a GPU, or else the CPU. Run it again after a kill, with any number of processes, and it
goes on from its last checkpoint. docs/launching.md has the lines for several hosts and for Slurm.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import laplacer as lp

HAS_GPUS = torch.cuda.is_available()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default this script")
    parser.add_argument("--out", type=Path, default=Path("out/finetune"), help="all hosts must share it")
    parser.add_argument("--cluster", help="such as 16xH100; by default this host's GPUs")
    parser.add_argument("--strategy", type=json.loads, default={}, help="fields to fix, as JSON")
    parser.add_argument("--batch-size", type=int, default=4, help="of all replicas together")
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--prompt", default="import")
    return parser.parse_args()


def make_plan(model, options, processes):
    tokens = torch.zeros(options.batch_size, options.length, dtype=torch.long)
    inputs, autocast = {"input_ids": tokens, "labels": tokens}, "bfloat16" if HAS_GPUS else None
    graph = lp.trace(model, kwargs=inputs, training=True, optimizer="fused_adam", autocast=autocast)
    cluster = lp.load_cluster(options.cluster or ("local" if HAS_GPUS else f"{processes}xA100"))
    plan = lp.place(graph, cluster, strategy=lp.Strategy(**options.strategy))
    others = plan.strategy.tensor * plan.strategy.pipeline
    if plan.strategy.data * others != processes:  # a small model may be fastest on fewer devices
        degrees = {key: options.strategy.get(key, 1) for key in ("tensor", "pipeline")}
        degrees["data"] = processes // (degrees["tensor"] * degrees["pipeline"])
        plan = lp.place(graph, cluster, strategy=lp.Strategy(**options.strategy | degrees))
    return plan


def share_of_batch(tokens, step, placed, options):
    """The same windows of text for any number of replicas, of which each reads only its own."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - options.length, (options.batch_size, 1), generator=generator)
    windows = tokens[starts[placed.replica :: placed.replicas] + torch.arange(options.length)]
    return {"input_ids": windows, "labels": windows}


def main():
    options = parse_arguments()
    if HAS_GPUS:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if HAS_GPUS else "gloo")
    is_first, folder = dist.get_rank() == 0, options.model
    say = print if is_first else lambda *_, **__: None
    if not Path(folder).is_dir():
        folder = snapshot_download(
            folder, allow_patterns=["model*.safetensors", "*.json", "*.txt", "*.model"]
        )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"])
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    model.tie_weights()  # `init_empty_weights` unties them

    if is_first:
        make_plan(model.train(), options, dist.get_world_size()).save(options.out / "plan.json")
    dist.barrier()
    say(plan := lp.load_plan(options.out / "plan.json"))
    placed = lp.apply(model, plan, weights=folder, own_share=True).train()
    optimizer = torch.optim.AdamW(placed.parameters(), lr=options.rate, fused=True)
    checkpoint, done = options.out / "checkpoint", 0
    if (checkpoint / "checkpoint.json").exists():
        done = placed.load_checkpoint(checkpoint, optimizer)["steps"]
        say(f"resuming after step {done}")

    for step in range(done + 1, options.steps + 1):
        torch.manual_seed(step)  # for dropout
        loss = placed.step(**share_of_batch(tokens, step, placed, options))
        norm = placed.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss:.5f}, gradient norm {norm:.3f}", flush=True)
        if step % options.save_every == 0 or step == options.steps:
            placed.save_checkpoint(checkpoint, optimizer, {"steps": step})

    placed.save_pretrained(options.out / "model")
    dist.destroy_process_group()
    if is_first:
        tokenizer.save_pretrained(options.out / "model")
        tuned = AutoModelForCausalLM.from_pretrained(options.out / "model")
        generated = tuned.generate(**tokenizer(options.prompt, return_tensors="pt"), max_new_tokens=12)
        say(f"generated: {tokenizer.decode(generated[0])!r}")


if __name__ == "__main__":
    main()
