"""Small awkward models, random plans for them, and the check that a placed model trains alike."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import laplacer as lp

BATCH = 4


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, x):
        return self.function(x, **self.parts)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.second_norm(self.second(self.first_norm(self.first(x)).relu_()))
        out += x
        return out.relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        stem = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.body = nn.Sequential(*stem, Block(4), Block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(4, 5)

    def forward(self, images, labels=None):
        logits = self.head(self.body(images))
        return logits if labels is None else cross_entropy(logits, labels)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 1)

    def forward(self, x, target=None):
        out, state = self.lstm(x)
        return (out, state) if target is None else mse_loss(self.head(out), target)


class Untidy(nn.Module):
    """Dicts in and out; shared, frozen and unused weights; writes through views; moving buffers."""

    def __init__(self):
        super().__init__()
        self.first, self.twin, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
        self.offset = nn.Parameter(torch.randn(3, 6))
        self.register_buffer("average", torch.zeros(6))
        self.register_buffer("calls", torch.zeros(()))
        self.unregistered = torch.linspace(1, 2, 6)

    def forward(self, batch, scale=1.0):
        hidden = self.frozen(self.first(batch["x"]) + self.offset) * self.unregistered - self.average
        out = torch.zeros_like(hidden)
        out[:, 1:] = self.layer(hidden)[:, :-1]
        out[..., ::2] += torch.tensor([1.0, 2.0, 3.0], device=out.device)
        out = self.twin(out.flip(1)) * scale
        self.calls += 1
        self.average = 0.5 * self.average + 0.5 * out.detach().mean((0, 1))
        return {"hidden": hidden.transpose(1, 2), "loss": mse_loss(out, batch["y"]), "note": None}


class Attention(nn.Module):
    """Linear in `values`' weight, so that weight times its gradient is the loss if the masks agree."""

    def __init__(self, mask=None, shared_heads=4, width=8, recomputes=False, **options):
        super().__init__()
        self.queries, self.keys = nn.Linear(3, 4 * width), nn.Linear(3, shared_heads * width)
        self.values = nn.Linear(3, shared_heads * width, bias=False)
        self.bias = nn.Parameter(torch.randn(4, 6, 6)) if mask == "trained" else None
        self.mask, self.width, self.recomputes = mask, width, recomputes
        self.options = options | {"enable_gqa": shared_heads != 4}

    def attend(self, x):
        layers = self.queries, self.keys, self.values
        heads = [layer(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for layer in layers]
        scores = x[:, None, None, :, 0].contiguous()
        mask = {"bool": scores > scores.mean(-1, True), "added": scores, "trained": self.bias}.get(self.mask)
        return scaled_dot_product_attention(*heads, mask, **self.options)

    def forward(self, x):
        mixed = checkpoint(self.attend, x, use_reentrant=False) if self.recomputes else self.attend(x)
        return (mixed * x[:, None, :, :1]).sum()


ATTENTION_CASES = {
    "causal": {"is_causal": True, "scale": 0.3},
    "padding": {"mask": "bool"},
    "added mask": {"mask": "added"},
    "trained mask": {"mask": "trained"},
    "grouped heads": {"shared_heads": 2, "mask": "bool"},
    "checkpointed": {"recomputes": True, "mask": "bool"},
}


def _tokens():
    return (), {"input_ids": torch.randint(20, (BATCH, 6)), "labels": torch.randint(20, (BATCH, 6))}


def gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)), _tokens


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)), _tokens


# Each returns a model and a function that draws its (args, kwargs).
MODELS = {
    "gpt2": gpt2,
    "t5": t5,
    "resnet": lambda: (ResNet(), lambda: ((torch.randn(BATCH, 3, 10, 10), torch.randint(5, (BATCH,))), {})),
    "lstm": lambda: (Recurrent(), lambda: ((torch.randn(BATCH, 3, 3), torch.randn(BATCH, 3, 1)), {})),
    "untidy": lambda: (
        Untidy(),
        lambda: (({"x": torch.randn(BATCH, 3, 6), "y": torch.randn(BATCH, 3, 6)},), {"scale": 0.5}),
    ),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


def profiled():
    """A factory, as `graph=<module>:<factory>` takes it."""
    model, draw = build("resnet")
    return model, *draw()


def random_plan(graph, devices, seed=0, microbatches=1):
    """Random devices, and a random topological order."""
    rng = np.random.default_rng(seed)
    cluster = lp.Cluster([{"count": devices, "memory": "16 GiB"}], {"bandwidth": "12 GB/s"})
    simulator = lp.Simulator(graph, cluster, microbatches)
    rank = rng.random(simulator.graph.num_ops) * simulator.graph.num_ops
    for producer, reader in sorted(zip(*simulator.graph.edges, strict=True), key=lambda edge: edge[1]):
        rank[reader] = max(rank[reader], rank[producer] + rng.random())
    return simulator.plan(rng.integers(devices, size=graph.num_groups), np.argsort(rank, kind="stable"))


def accumulate(model, args, kwargs, parts):
    """The mean loss over `parts` equal cuts of the batch, with its gradient added to the model's."""
    total = 0
    for part in range(parts):
        cut_args, cut_kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor, part=part: tensor.chunk(parts)[part].contiguous(), (args, kwargs)
        )
        output = model(*cut_args, **cut_kwargs)
        loss = (output if isinstance(output, torch.Tensor) else output["loss"]) / parts
        loss.backward()
        total += loss.detach()
    return total


def assert_trains_alike(name, devices, microbatches=1, seed=0, **options):
    """Loss and gradients at each of three optimizer steps, then weights and buffers."""
    model, draw = build(name)
    reference = copy.deepcopy(model)
    plan = random_plan(lp.trace(model, *draw(), training=True), len(devices), seed, microbatches)
    placed = lp.apply(model, plan, devices, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (placed, reference)]
    close = {"rtol": 1e-4, "atol": 2e-5, "check_device": False}
    for _ in range(3):
        args, kwargs = draw()
        expected = accumulate(reference, args, kwargs, microbatches)
        torch.testing.assert_close(placed.step(*args, **kwargs), expected, **close)
        own = {key: weight.grad for key, weight in placed.named_parameters() if not weight.is_meta}
        torch.testing.assert_close(own, {key: reference.get_parameter(key).grad for key in own}, **close)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(placed.clip_grad_norm_(0.5), norm, **close)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(placed.full_state_dict(), dict(reference.state_dict()), **close)
    return placed
