"""Networks built on attention."""

import torch
from torch import Tensor, nn

from laplacer.sources.architectures.layers import Apply, Branches, product, residual, total
from laplacer.sources.architectures.task import Draw, Task, integers

_HEAD_WIDTH = 64


class _LayerConfig:
    """The choices that all layers of a stack share."""

    def __init__(self, draw: Draw, *widths: int) -> None:
        self.width, self.dropout = draw.choice(widths), draw.pick(0, 0.1)
        self.gated, self.parallel, self.sdpa, self.fused_qkv = (draw.random() < 0.5 for _ in range(4))

    def sublayer(self, layer: nn.Module) -> nn.Module:
        return nn.Sequential(nn.LayerNorm(self.width), layer, nn.Dropout(self.dropout))

    def mlp(self) -> nn.Module:
        inner = self.width * (3 if self.gated else 4)
        up: nn.Module = nn.Sequential(nn.Linear(self.width, inner), nn.SiLU() if self.gated else nn.GELU())
        if self.gated:
            up = Branches(product, up, nn.Linear(self.width, inner))
        return self.sublayer(nn.Sequential(up, nn.Linear(inner, self.width)))

    def block(self, causal: bool = False) -> nn.Module:
        attention, mlp = self.sublayer(_Attention(self, causal)), self.mlp()
        if self.parallel:
            return Branches(total, nn.Identity(), attention, mlp)
        return nn.Sequential(residual(attention), residual(mlp))


class _Attention(nn.Module):
    def __init__(self, config: _LayerConfig, causal: bool = False, memory_width: int = 0) -> None:
        super().__init__()
        width, self.sdpa, self.causal = config.width, config.sdpa, causal
        fused, keys = config.fused_qkv and not memory_width, memory_width or width
        shapes = [(width, 3 * width)] if fused else [(width, width), (keys, width), (keys, width)]
        self.qkv, self.out = nn.ModuleList(nn.Linear(*shape) for shape in shapes), nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        parts = [layer(memory if at and memory is not None else x) for at, layer in enumerate(self.qkv)]
        parts = parts if len(parts) == 3 else parts[0].chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in parts)
        if self.sdpa:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:
            scores = q @ k.transpose(2, 3) * _HEAD_WIDTH**-0.5
            if self.causal:
                scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
            mixed = scores.softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def transformer(draw: Draw) -> Task:
    config, causal = _LayerConfig(draw, 512, 768, 1024, 1280), draw.random() < 0.5
    words, shape = draw.pick(16_000, 32_000, 50_304), draw.pick((32, 128), (16, 256), (8, 512), (24, 256))
    blocks = (config.block(causal) for _ in range(draw.depth(10, 36)))
    network = nn.Sequential(nn.Embedding(words, config.width), *blocks, nn.Linear(config.width, words))
    return Task(network, [integers(*shape)], [integers(*shape)])


class _TwoTowers(nn.Module):
    """Two encoders, then layers in which the text attends to the other, and perhaps the other way too."""

    def __init__(self, draw: Draw, patches: bool, words: int) -> None:
        super().__init__()
        text, other = _LayerConfig(draw, 512, 768, 1024), _LayerConfig(draw, 512, 768, 1024)
        source = nn.Linear(768, other.width) if patches else nn.Embedding(words, other.width)
        embeddings = nn.Embedding(words, text.width), source
        self.towers = nn.ModuleList(
            nn.Sequential(embedding, *(config.block() for _ in range(draw.depth(3, draw.randint(6, 16)))))
            for embedding, config in zip(embeddings, (text, other), strict=True)
        )
        fusions, self.sides = draw.depth(2, 8), draw.randint(1, 2)
        pairs = [(text, other), (other, text)][: self.sides] * fusions
        self.cross = nn.ModuleList(_Attention(config, memory_width=memory.width) for config, memory in pairs)
        self.blocks = nn.ModuleList(config.block(causal=self.sides == 1) for config, _ in pairs)
        self.heads = nn.ModuleList(nn.Linear(config.width, words) for config, _ in pairs[: self.sides])

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        streams = [tower(x) for tower, x in zip(self.towers, inputs, strict=True)]
        for at, (cross, block) in enumerate(zip(self.cross, self.blocks, strict=True)):
            if not (side := at % self.sides):
                before = list(streams)
            streams[side] = block(before[side] + cross(before[side], before[1 - side]))
        return [head(streams[side]) for side, head in enumerate(self.heads)]


def two_towers(draw: Draw) -> Task:
    patches, batch = draw.random() < 0.5, draw.pick(24, 32, 48)
    lengths = draw.pick(96, 128, 192), draw.pick(128, 196)
    network = _TwoTowers(draw, patches, draw.pick(8192, 32_000))
    other = torch.zeros(batch, lengths[1], 768) if patches else integers(batch, lengths[1])
    targets = [integers(batch, length) for length in lengths[: network.sides]]
    return Task(network, [integers(batch, lengths[0]), other], targets)


def conformer(draw: Draw) -> Task:
    """Convolution after attention, or beside it as in Branchformer."""
    config, kernel = _LayerConfig(draw, 384, 512, 768), draw.pick(15, 31)
    width, batch, frames = config.width, draw.pick(16, 24, 32), draw.pick(256, 384, 512)
    layers: list[nn.Module] = [nn.Linear(320, width)]  # four stacked frames of 80 mel bins
    for _ in range(draw.depth(5, 20)):
        depthwise = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        flip = Apply(lambda x: x.transpose(1, 2))
        body = nn.Linear(width, 2 * width), nn.GLU(), flip, depthwise, nn.BatchNorm1d(width), nn.SiLU(), flip
        mixers = [
            config.sublayer(_Attention(config)),
            config.sublayer(nn.Sequential(*body, nn.Linear(width, width))),
        ]
        middle = [Branches(total, nn.Identity(), *mixers)] if config.parallel else map(residual, mixers)
        layers.append(
            nn.Sequential(residual(config.mlp()), *middle, residual(config.mlp()), nn.LayerNorm(width))
        )
    network = nn.Sequential(*layers, nn.Linear(width, 1024))
    return Task(network, [torch.zeros(batch, frames, 320)], [integers(batch, frames)])
