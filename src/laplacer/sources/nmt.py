"""An LSTM encoder-decoder with attention, unrolled: the NMT model of the placement literature."""

import torch
from torch import Tensor, nn


class Translator(nn.Module):
    """Luong's dot-product attention on top of the decoder. `forward` returns the loss."""

    def __init__(self, vocabulary: int = 32_000, width: int = 1024, layers: int = 4) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(vocabulary, width)
        self.target_embedding = nn.Embedding(vocabulary, width)
        self.encoder = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))
        self.decoder = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))
        self.attention = _Attention(width)
        self.projection = nn.Linear(width, vocabulary)

    def forward(self, source: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        states: list[tuple[Tensor, Tensor] | None] = [None] * len(self.encoder)
        encoded = [_step(self.encoder, word, states) for word in self.source_embedding(source).unbind(1)]
        memory, losses = torch.stack(encoded, 1), []
        for word, label in zip(self.target_embedding(target).unbind(1), labels.unbind(1), strict=True):
            attended = self.attention(_step(self.decoder, word, states), memory)
            losses.append(nn.functional.cross_entropy(self.projection(attended), label))
        return torch.stack(losses).mean()


def _step(cells: nn.ModuleList, hidden: Tensor, states: list[tuple[Tensor, Tensor] | None]) -> Tensor:
    for layer, cell in enumerate(cells):
        hidden, _ = states[layer] = cell(hidden, states[layer])
    return hidden


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.combine = nn.Linear(2 * width, width, bias=False)

    def forward(self, query: Tensor, memory: Tensor) -> Tensor:
        weights = (memory @ query.unsqueeze(2)).softmax(1)  # (batch, length, 1)
        context = (weights.transpose(1, 2) @ memory).squeeze(1)
        return self.combine(torch.cat([context, query], 1)).tanh()
