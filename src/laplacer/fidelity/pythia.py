"""Pythia in plain PyTorch, with the dtypes and buffers that it had when hf_train_memory.csv was measured.

That was in transformers 4.42, whose rotary tables were float32 in any model. So were the queries, the cached
keys and eager attention's scores. Later versions keep all of those in the model's dtype.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_POSITIONS, _ROTATED_SHARE = 2048, 0.25


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, is_fused: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.is_fused, self.rotated = heads, is_fused, int(width // heads * _ROTATED_SHARE)
        self.inputs = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)).to(dtype)
        self.output = nn.Linear(width, width, dtype=dtype)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        ).to(dtype)
        # Every layer has its own, whichever attention it runs.
        self.cos, self.sin = (nn.Buffer(torch.empty(_POSITIONS, self.rotated)) for _ in range(2))
        self.is_visible = nn.Buffer(torch.empty(_POSITIONS, _POSITIONS, dtype=torch.bool))

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.inputs(x).unflatten(-1, (self.heads, -1))
        size = parts.shape[-1] // 3
        # Slices, since each one's gradient is then as large as the whole.
        query, key, value = (parts[..., i * size : (i + 1) * size].transpose(1, 2) for i in range(3))
        cos, sin = self.cos[positions], self.sin[positions]
        query, key = self._with_rotary(query, cos, sin), self._with_rotary(key, cos, sin)
        if self.is_fused:
            lowered = query.to(x.dtype), key.to(x.dtype)
            mixed = functional.scaled_dot_product_attention(*lowered, value, is_causal=True)
        else:
            mixed = self._scores(query, key, mask).softmax(-1).to(x.dtype) @ value
        attended = self.output(mixed.transpose(1, 2).contiguous().flatten(2))
        return self.mlp(x) + attended + x, key, value

    def _with_rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        front, back, half = x[..., : self.rotated], x[..., self.rotated :], self.rotated // 2
        across = torch.cat([-front[..., half:], front[..., :half]], -1)
        return torch.cat([front * cos + across * sin, back], -1)

    def _scores(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, length, size = query.shape
        zeros = query.new_zeros(batch * heads, length, length)
        scores = zeros.baddbmm(query.flatten(0, 1), key.flatten(0, 1).mT, alpha=size**-0.5)
        lowest = query.new_full((), torch.finfo(query.dtype).min)
        scores = scores.unflatten(0, (batch, heads)).where(self.is_visible[:length, :length], lowest)
        return scores if mask is None else scores + mask


class Pythia(nn.Module):
    """Returns the logits, then each layer's keys and values: its config has `use_cache` on."""

    def __init__(
        self, layers: int, width: int, heads: int, vocabulary: int, is_fused: bool, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width, dtype=dtype)
        self.layers = nn.ModuleList(_Layer(width, heads, is_fused, dtype) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)).to(dtype)

    def forward(self, tokens: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, ...]:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x, cache = self.tokens(tokens), list[Tensor]()
        for layer in self.layers:
            x, *cached = layer(x, positions, attention_mask)
            cache += cached
        return self.head(x), *cache
