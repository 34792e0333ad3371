"""A checkpointed model in a pipeline: its blocks run again only when their gradients arrive."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.search.pipeline import thrifty_orders

BLOCKS, PARTS, ROWS, WIDTH, WIDE = 8, 8, 8192, 512, 8192
INPUT_BYTES = ROWS * WIDTH * 4  # of one block, for one micro-batch


class ByHand(torch.autograd.Function):
    """A checkpoint of `x @ up @ down` that uses no autograd."""

    @staticmethod
    def forward(context, x, up, down):
        context.save_for_backward(x, up, down)
        return x @ up.T @ down.T

    @staticmethod
    def backward(context, gradient):
        x, up, down = context.saved_tensors
        hidden, inner = x @ up.T, gradient @ down
        return inner @ up, inner.T @ x, gradient.T @ hidden


KINDS = {
    "usual": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "nested": lambda block, x: checkpoint(KINDS["usual"], block, x, use_reentrant=False),
    "by hand": lambda block, x: ByHand.apply(x, block[0].weight, block[2].weight),
}


class Chain(nn.Sequential):
    def __init__(self, kind="usual"):
        layers = lambda: (nn.Linear(WIDTH, WIDE, False), nn.GELU(), nn.Linear(WIDE, WIDTH, False))  # noqa: E731
        super().__init__(*(nn.Sequential(*layers()) for _ in range(BLOCKS)))
        self.kind = kind

    def forward(self, x):
        for block in self:
            x = KINDS[self.kind](block, x)
        return x.square().mean()


def two_gpus(memory="80 GiB"):
    return lp.Cluster([{"kind": "RTX4090", "count": 2, "memory": memory}], {"bandwidth": "24 GB/s"})


def peaks_of_halves(graph, first_of_second_half):
    """Under 1F1B and with one micro-batch at a time, and the speed-up of the first over the second."""
    simulator = lp.Simulator(graph, two_gpus(), PARTS)
    forward = graph.order[~graph.backward[graph.order]]
    holders = [graph.index_of(op) for name, op in graph.info["state"].items() if first_of_second_half in name]
    cut = min(holders)
    assignment = np.zeros(graph.num_groups, int)
    assignment[graph.group_of[forward[forward >= cut]]] = 1
    for op in graph.order[graph.per_group(~graph.backward)[graph.group_of[graph.order]] == 0]:
        producers, readers = graph.edges
        assignment[graph.group_of[op]] = assignment[graph.group_of[producers[readers == op]]].min(initial=1)
    both, one = (
        simulator.plan(assignment, order) for order in thrifty_orders(evaluator_of(simulator), assignment)
    )
    return np.array(both.peak_memory), np.array(one.peak_memory), one.step_time / both.step_time


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_micro_batch_in_flight_costs_the_blocks_inputs(kind):
    with torch.device("meta"):
        graph = lp.trace(Chain(kind), torch.zeros(PARTS * ROWS, WIDTH), training=True)
    both, one, speedup = peaks_of_halves(graph, "4.0.weight")
    assert 0 < both[0] - one[0] <= (BLOCKS / 2 + 1) * INPUT_BYTES and both[1] == one[1]
    assert speedup > 1.5


def test_one_tower_does_not_wait_for_the_other():
    class Towers(nn.ModuleList):
        def forward(self, x):
            return sum(checkpoint(tower, x, use_reentrant=False).square().sum() for tower in self)

    towers = Towers(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
    graph = lp.trace(towers, torch.zeros(2, 4), training=True)
    of_tower = [{graph.modules[op][:1] for op in edge} for edge in zip(*graph.edges, strict=True)]
    assert {"0", "1"} not in of_tower


def test_checkpointed_lora_pipelines_in_the_memory_of_one_micro_batch():
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4, "vocab_size": 1000}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16()
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM")).train()
        tokens = torch.zeros(PARTS, 2048, dtype=torch.long)
    graph = lp.trace(model, kwargs={"input_ids": tokens, "labels": tokens}, training=True)
    assert len(graph.repeated_blocks[0].ops) == 3  # the first one's input needs no gradient
    both, one, speedup = peaks_of_halves(graph, ".layers.2.")
    assert both[0] - one[0] <= 4.1 * 2048 * 4096 * 2 and speedup > 1.5
    plan = lp.place(
        graph, two_gpus(1.1 * one.max()), "contiguous", lp.Budget(evaluations=60), microbatches=PARTS
    )
    assert sum(plan.busy_seconds) > 1.5 * plan.step_time
