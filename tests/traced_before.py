"""Models whose trace has changed since version 1, and the script that stored their plans then.

Run with that version's source on the path: python tests/traced_before.py tests/fixtures/traces-v1
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import laplacer as lp

LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 12}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(8, 24), nn.Linear(8, 1), 0.25

    def forward(self, x, keep):
        heads = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, keep[:, None, None], self.dropout)
        return self.out(mixed.transpose(1, 2).flatten(2)).square().mean()


class Autocasts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1))

    def forward(self, x):
        with torch.autocast(x.device.type):
            return self.layers(x).float().square().mean()


def attends():
    torch.manual_seed(0)
    return Attends(), (torch.randn(4, 5, 8), torch.arange(5) < torch.tensor([[5], [4], [3], [2]]))


def autocasts():
    torch.manual_seed(0)
    return Autocasts(), (torch.randn(4, 8),)


def llama_config():
    from transformers import LlamaConfig

    return LlamaConfig(**LLAMA, architectures=["LlamaForCausalLM"])


def main(folder):
    from small_models import random_plan

    llama_config().save_pretrained(folder / "llama")
    llama = lp.load_graph(f"hf:{folder / 'llama'}", batch_size=4, sequence_length=6)
    graphs = {make.__name__: lp.trace(*make(), training=True) for make in (attends, autocasts)}
    for name, graph in (graphs | {"llama": llama}).items():
        random_plan(graph, 2, microbatches=1 + (name == "attends")).save(folder / f"{name}.json")
    cluster = lp.load_cluster("4xV100-pcie")
    for name, option in {"modules": {"granularity": "module"}, "replicas": {"replicas": 2}}.items():
        lp.place(graphs["attends"], cluster, "heft", **option).save(folder / f"attends-{name}.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
