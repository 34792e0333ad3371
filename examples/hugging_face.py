"""Plan a Hugging Face model without its weights, then load them straight onto two small devices.

python examples/hugging_face.py [MODEL_ID_OR_FOLDER]      (needs the `hf` extra)
"""

import sys
from pathlib import Path

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import laplacer as lp


def main(source="distilbert/distilgpt2"):
    folder = source
    if not Path(source).is_dir():
        folder = snapshot_download(source, allow_patterns=["config.json", "model*.safetensors"])
    config = AutoConfig.from_pretrained(folder)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config).eval()
    model.tie_weights()  # `init_empty_weights` unties them
    tokens = torch.randint(config.vocab_size, (2, 8))

    graph = lp.trace(model, kwargs={"input_ids": tokens})
    too_small = 0.9 * graph.state_bytes.sum()  # neither device can hold the model alone
    cluster = lp.Cluster([{"count": 2, "kind": "V100", "memory": too_small}], {"bandwidth": "12 GB/s"})
    plan = lp.place(graph, cluster, budget=lp.Budget(evaluations=500))
    print(plan)

    devices = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu:0", "cpu:1"]
    placed = lp.apply(model, plan, devices, weights=folder)
    logits = placed(input_ids=tokens).logits.cpu()

    expected = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True)(tokens).logits
    print(f"largest difference from the unplaced model: {(logits - expected).abs().max():.2g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
