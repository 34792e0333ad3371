"""Fit a Hugging Face language model on three unequal cards, none of which could train it alone.

python examples/hugging_face.py [MODEL_ID_OR_FOLDER]      (needs the `hf` extra)

CPU devices stand in for the cards unless there are three GPUs. The plan could also come from
`laplacer place graph=hf:distilbert/distilgpt2 cluster=cards.yaml`, through `lp.load_plan`.
"""

import sys
from pathlib import Path

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import laplacer as lp

SHARES = {"A100": 0.7, "V100": 0.4, "T4": 0.2}  # each card's memory, as a share of what training needs


def small_cards(graph):
    """Yours would be `lp.load_cluster("cards.yaml")`, with the memory that they really have."""
    needed = lp.place(graph, lp.Cluster([{"memory": "1 TB"}]), "single").peak_memory[0]
    cards = [{"kind": kind, "memory": int(share * needed)} for kind, share in SHARES.items()]
    return lp.Cluster(cards, {"bandwidth": "12 GB/s", "latency": "10 us"})


def main(source="distilbert/distilgpt2"):
    folder = source
    if not Path(source).is_dir():
        folder = snapshot_download(source, allow_patterns=["config.json", "model*.safetensors"])
    config = AutoConfig.from_pretrained(folder)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()  # `init_empty_weights` unties them
    model.eval()  # no dropout, so that the losses below can be compared
    tokens = torch.randint(config.vocab_size, (2, 8))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}  # as a tokenizer gives them

    graph = lp.trace(model, kwargs={**batch, "labels": tokens}, training=True, optimizer="adam")
    plan = lp.place(graph, small_cards(graph), budget=lp.Budget(evaluations=500))
    print(plan)

    kind = "cuda" if torch.cuda.device_count() >= len(SHARES) else "cpu"
    placed = lp.apply(model, plan, [f"{kind}:{card}" for card in range(len(SHARES))], weights=folder)
    homes = placed.state_devices
    for card, memory in enumerate(plan.device_memory):
        held = sum(weight.nbytes for name, weight in placed.named_parameters() if homes[name] == card)
        print(f"card {card}: weights, gradients and Adam's slots take {4 * held / memory:.0%} of it")

    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    difference = (placed(**batch).logits.cpu() - plain(**batch).logits).abs().max()
    print(f"logits differ from the unplaced model's by {difference:.2g}")

    optimizers = [torch.optim.Adam(each.parameters(), lr=1e-4) for each in (placed, plain)]
    for step in range(3):
        loss = placed.step(**batch, labels=tokens)
        expected = plain(**batch, labels=tokens).loss
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step}: loss {loss:.5f}, unplaced {expected:.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
