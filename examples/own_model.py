"""Plan your own model and train it by the plan, on two GPUs if there are two and else on two CPU cores.

python examples/own_model.py
laplacer place graph=examples/own_model.py:build cluster=4xV100-pcie batch_size=4096
"""

import torch
from torch import nn

import laplacer as lp


class TwoTowers(nn.Module):
    """To be trained by a plan, a model returns its loss."""

    def __init__(self, width=256):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
            for _ in range(2)
        )
        self.head = nn.Linear(2 * width, 1)

    def forward(self, x, target):
        features = torch.cat([self.left(x), self.right(x)], dim=1)
        return nn.functional.mse_loss(self.head(features), target)


def batch(size=512):
    x = torch.randn(size, 32)
    return x, x.sin().sum(dim=1, keepdim=True)


def build():
    return TwoTowers(), batch()


def main():
    torch.manual_seed(0)
    devices = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu:0", "cpu:1"]
    model, args = build()

    # `profile` is `lp.trace` with measured op times in place of a datasheet's.
    graph = lp.runtime.profile(model, args, training=True, device=devices)
    cluster = lp.Cluster([{"count": 2, "memory": "4 GiB"}], lp.runtime.measure_link(*devices))
    plan = lp.place(graph, cluster, budget=lp.Budget(evaluations=500))
    print(plan)

    placed = lp.apply(model, plan, devices)
    optimizer = torch.optim.Adam(placed.parameters(), lr=3e-3)
    for step in range(41):
        optimizer.zero_grad()
        loss = placed.step(*batch())
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
