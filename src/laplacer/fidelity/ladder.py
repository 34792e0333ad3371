"""A GPT-2 in plain PyTorch, as gpt2_a100_ladder.csv describes the one that it timed."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_LAYERS, _WIDTH, _HEADS, _POSITIONS, _DROPOUT = 12, 768, 12, 1024, 0.1


class _UnfusedLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        mean, variance = input.mean(-1, keepdim=True), input.var(-1, keepdim=True, unbiased=False)
        return self.weight * ((input - mean) / torch.sqrt(variance + self.eps)) + self.bias


class _UnfusedGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class _Attention(nn.Module):
    def __init__(self, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused
        widths = [3 * _WIDTH] if is_fused else [_WIDTH] * 3
        self.inputs = nn.ModuleList(nn.Linear(_WIDTH, width, bias=False) for width in widths)
        self.output = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.inputs[0](x).chunk(3, -1) if self.is_fused else [layer(x) for layer in self.inputs]
        query, key, value = (part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in parts)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, None, _DROPOUT, is_causal=True)
        else:
            is_later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            scores = (query @ key.mT).masked_fill_(is_later, -math.inf) / math.sqrt(key.shape[-1])
            mixed = functional.dropout(scores.softmax(-1), _DROPOUT) @ value
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class LadderGpt2(nn.Module):
    """With `is_native`, layer norm and GELU are PyTorch's own. With `is_fused`, so is attention."""

    def __init__(self, vocabulary: int, is_native: bool, is_fused: bool) -> None:
        super().__init__()
        norm = nn.LayerNorm if is_native else _UnfusedLayerNorm
        self.tokens, self.positions = nn.Embedding(vocabulary, _WIDTH), nn.Embedding(_POSITIONS, _WIDTH)
        self.branches = nn.ModuleList()
        for _ in range(_LAYERS):
            gelu = nn.GELU("tanh") if is_native else _UnfusedGelu()
            for layers in (
                [_Attention(is_fused)],
                [nn.Linear(_WIDTH, 4 * _WIDTH), gelu, nn.Linear(4 * _WIDTH, _WIDTH)],
            ):
                self.branches.append(nn.Sequential(norm(_WIDTH), *layers, nn.Dropout(_DROPOUT)))
        self.head = nn.Sequential(norm(_WIDTH), nn.Linear(_WIDTH, vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = functional.dropout(self.tokens(tokens) + self.positions(positions), _DROPOUT)
        for branch in self.branches:
            x = x + branch(x)
        logits: Tensor = self.head(x)
        return logits
