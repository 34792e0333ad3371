"""The host's time for a step of a placed model, against eager PyTorch on the same model.

Writes results/host_time.md.
"""

import argparse
import copy
import statistics
import time
from unittest.mock import patch

import numpy as np
import torch
from common import equal_devices, table, write_result
from torch import nn

import laplacer as lp
from laplacer.runtime import devices
from laplacer.runtime.generated import Code
from laplacer.runtime.schedule import Compute
from laplacer.sources.tracing.program import Op, Ref, TensorLayout, Value

BATCH, WIDTH = 2, 16
# The name, the devices, and whether one thread issues the ops of all, as it does for GPUs.
WAYS = (("1 device", 1, True), ("4 devices", 4, True), ("2 threads", 2, False))


class WithLoss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Cells(nn.LSTMCell):
    def forward(self, x):
        state, outputs = None, []
        for step in x:
            state = super().forward(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)


def mlp():
    layers = (layer for _ in range(16) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    return WithLoss(*layers), {"x": torch.randn(BATCH, WIDTH)}


def transformer():
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True) for _ in range(4)]
    for layer in layers:
        layer.self_attn.dropout = 0.0
    return WithLoss(*layers), {"x": torch.randn(BATCH, 4, WIDTH)}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=WIDTH, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0)
    config.attn_pdrop, tokens = 0.0, torch.randint(32, (BATCH, 4))
    return GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens, "use_cache": False}


def conv_net():
    def block():
        return nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()

    return WithLoss(*(layer for _ in range(8) for layer in block())), {"x": torch.randn(BATCH, 4, 4, 4)}


def language_model(recurrent):
    layers = nn.Embedding(32, WIDTH), recurrent, nn.Linear(WIDTH, 32)
    return WithLoss(*layers), {"x": torch.randint(32, (8, BATCH))}


MODELS = {
    "MLP": mlp,
    "transformer": transformer,
    "GPT-2": gpt2,
    "conv net": conv_net,
    "LSTM cells": lambda: language_model(Cells(WIDTH, WIDTH)),
    "LSTM": lambda: language_model(Recurrent(WIDTH, WIDTH, num_layers=2)),
}


def eager_step(model, inputs, training):
    def step():
        output = model(**inputs)
        if training:
            getattr(output, "loss", output).backward()

    return step


def placed_step(model, inputs, graph, count, one_thread):
    """Consecutive groups share a device."""
    stages = np.arange(graph.num_groups) * count // graph.num_groups
    plan = lp.Simulator(graph, equal_devices(count, "1 GiB")).plan(stages)
    transport = devices.StreamTransport if one_thread else devices.ThreadTransport
    with patch.object(devices, "ThreadTransport", transport):
        placed = lp.apply(model, plan, [f"cpu:{device}" for device in range(count)] if count > 1 else ["cpu"])
    run = placed.step if graph.backward.any() else placed
    return lambda: run(**inputs)


def cpu_seconds(model, step, steps=5):
    """Of one step, over all threads. Gradients are cleared before each, off the clock."""
    total, weights = 0.0, list(model.parameters())
    for _ in range(steps):
        for weight in weights:
            weight.grad = None
        began = time.process_time()
        step()
        total += time.process_time() - began
    return total / steps


def measure(name, training, rounds):
    """The ops, eager's seconds, and each way's ratio to them."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    graph = lp.trace(model.train(training), kwargs=inputs, training=training)
    runs = [(model, eager_step(model, inputs, training))]
    for _, count, one_thread in WAYS:
        runs.append((own := copy.deepcopy(model), placed_step(own, inputs, graph, count, one_thread)))
    with torch.set_grad_enabled(training):
        seconds = np.array([[cpu_seconds(*run) for run in runs] for _ in range(1 + rounds)])[1:]
    ops = sum(kind != "input" for kind in graph.op_types)
    return ops, np.median(seconds[:, 0]), np.median(seconds[:, 1:] / seconds[:, :1], axis=0)


def generation_seconds(count):
    """For a chain of additions."""
    layout, instructions = TensorLayout((2, 2), (2, 1), torch.float32), []
    last = Value(layout)
    for _ in range(count):
        op = Op("add", torch.ops.aten.add.Tensor, (Ref(last, layout), 1.0))
        op.results.append(Value(layout, op))
        instructions.append(Compute(0, op, 0, [], [last], []))
        last = op.results[0]
    began = time.process_time()
    Code(instructions, [torch.device("cpu")]).functions(0)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument(
        "--most-ops", type=int, default=100_000, help="of the program whose generation is timed"
    )
    given = parser.parse_args()
    rounds = given.rounds
    torch.set_num_threads(1)
    sections = []
    for training in (True, False):
        found = {name: measure(name, training, rounds) for name in MODELS}
        rows = [
            [name, ops, f"{eager / ops * 1e6:.1f}", f"{ratios[0] * eager / ops * 1e6:.1f}"]
            + [f"{ratio:.2f}" for ratio in ratios]
            for name, (ops, eager, ratios) in found.items()
        ]
        columns = zip(*(ratios for *_, ratios in found.values()), strict=True)
        rows.append(["geometric mean", "", "", "", *(f"{statistics.geometric_mean(c):.2f}" for c in columns)])
        header = ["model", "ops", "eager, µs an op", "placed, µs an op", *(name for name, *_ in WAYS)]
        sections += ["## Forward and backward" if training else "## Inference", table(header, rows)]
    sizes = (given.most_ops // 100, given.most_ops // 10, given.most_ops)
    write_result(
        "host_time",
        "Host time of a placed model, against eager PyTorch",
        "Tensors are so small that the host sets the time. A step is timed whole, in CPU time, with the "
        "checks of the call and the model, the copies between devices, and the handing over of gradients. "
        f"Eager and placed steps take turns, and each ratio is the median of {rounds} such pairs. The last "
        "three columns are placed ÷ eager, where eager is always on one device and makes no copies. With "
        "`4 devices`, one thread issues all ops, as it does for GPUs. With `2 threads`, each CPU device has "
        "its own. Attention has no dropout, for which only GPUs have a fused kernel.",
        *sections,
        "## Generating the code\n\nOnce for each kind of call, after its trace.",
        table(["ops", "seconds"], [[f"{size:,}", f"{generation_seconds(size):.2f}"] for size in sizes]),
    )


if __name__ == "__main__":
    main()
