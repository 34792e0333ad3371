"""Forks the four ranks of test_replicas.py. Each compares itself with the model in one process."""

import copy
import json
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from ranks import devices_of_ranks
from torch import nn

import laplacer as lp
from laplacer.cost.step_model import StepModel
from laplacer.lowering import Choices
from laplacer.problem.replication import Reduction
from laplacer.runtime import buckets, execution

RANKS = 4
CLUSTER = lp.Cluster([{"count": RANKS, "memory": "1 GB"}], {"bandwidth": "10 GB/s"})
CASES = {  # layout, micro-batches, reduction
    "two of two": ([[0, 1], [2, 3]], 1, Reduction(100, "ring")),
    "spread and pipelined": ([[3, 1], [0, 2]], 2, Reduction(256, "hierarchical", 2, 50)),
    "three and an idle device": ([[0], [3], [1]], 1, Reduction(10**6, "knomial", 3)),
    "four of one": ([[0], [1], [2], [3]], 1, Reduction(64, "binomial")),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 3)
        self.first.bias.requires_grad_(False)
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, x, y=None):
        if self.training:
            self.seen += x.sum(0)
        out = self.last(self.middle(self.middle(self.first(x).tanh()).tanh()))
        return out if y is None else nn.functional.mse_loss(out, y)


def make_plan(graph, layout, microbatches, reduction):
    step = StepModel(graph, CLUSTER, Choices("op", microbatches, np.array(layout, np.int32)))
    assignment, order = np.arange(graph.num_groups) * len(layout[0]) // graph.num_groups, step.model.order
    return step.plan(assignment, order, reduction), step.lowered.tasks(
        assignment, order, reduction
    ).collectives


def close(ours, expected):
    return ours.shape == expected.shape and torch.allclose(ours.cpu(), expected, atol=1e-6)


def run_case(rank, devices, plan, planned_buckets, original, batch):
    reference, model, report = copy.deepcopy(original), copy.deepcopy(original), {}
    rows = plan.replica_devices
    if rank not in rows[0]:
        nn.init.zeros_(model.last.weight)  # the first replica's weights must replace these
    placed = lp.apply(model, plan, devices, timeout=120)
    with patch.object(buckets, "all_reduce", wraps=buckets.all_reduce) as calls:
        loss = placed.step(*batch)
    (expected := reference(*batch)).backward()
    own = {name: weight for name, weight in placed.named_parameters() if not weight.is_meta}
    trained = [name for name, weight in own.items() if weight.requires_grad]

    def gradients_agree():
        return all(close(own[name].grad, reference.get_parameter(name).grad) for name in trained)

    report |= {"holds": sorted(own), "loss": close(loss, expected.detach()), "gradients": gradients_agree()}
    device_set = next((row.index(rank) for row in rows if rank in row), None)
    sizes = [call.args[0].nbytes for call in calls.call_args_list]
    report["buckets as simulated"] = (
        sizes == planned_buckets.nbytes[planned_buckets.device == device_set].tolist()
    )

    placed.step(*(2 * tensor for tensor in batch))
    reference(*(2 * tensor for tensor in batch)).backward()
    report["accumulated gradients"] = gradients_agree()
    state = placed.full_state_dict()
    report["first replica's buffers"] = close(state["seen"], 3 * batch[0].chunk(len(rows))[0].sum(0))
    report["weights"] = all(close(state[name], weight) for name, weight in reference.named_parameters())
    report["outputs"] = close(placed.eval()(batch[0]), reference.eval()(batch[0]).detach())
    report["outputs of an odd batch"] = all(
        close(placed(batch[0][:size]), reference(batch[0][:size]).detach()) for size in (1, 3, 5)
    )
    for size in (1, 3, 7):
        placed.zero_grad(), reference.zero_grad()
        short = [tensor[:size] for tensor in batch]
        (expected := reference(*short)).backward()
        report[f"a batch of {size}"] = close(placed.step(*short), expected.detach()) and gradients_agree()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    report["clipping"] = close(placed.clip_grad_norm_(0.01), norm) and gradients_agree()
    return report, placed.train()


def reduces_during_the_backward_pass(placed, batch):
    """Holds the last gradient back until a bucket has been reduced: without overlap, that never comes."""
    reduced, all_reduce, waits = threading.Event(), buckets.all_reduce, []

    class Later(execution.Watcher):
        def before(self, task):
            if task.op.gradients and task.op.module == "first":
                waits.append(reduced.wait(30))

    def reduce_and_tell(*arguments, **options):
        all_reduce(*arguments, **options)
        reduced.set()

    with execution.watched(Later()), patch.object(buckets, "all_reduce", reduce_and_tell):
        placed.step(*batch)
    return waits == [True]


def main(rank, folder, device_type):
    """Each rank traces for itself: a CUDA build of torch cannot fork after a backward pass."""
    devices = devices_of_ranks(device_type, rank, RANKS)
    torch.manual_seed(0)
    model, batch = Net(), (torch.randn(12, 5), torch.randn(12, 3))
    graph = lp.trace(model, batch, training=True)
    plans = {name: make_plan(graph, *case) for name, case in CASES.items()}
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=RANKS, rank=rank)
    reports = {}
    for name, plan in plans.items():
        reports[name], placed = run_case(rank, devices, *plan, model, batch)
    reports["overlap"] = reduces_during_the_backward_pass(placed, batch)
    try:
        lp.apply(model, replace(plan[0], reduction=Reduction(64 + rank, "ring")), devices)
    except lp.LaplacerError as error:
        reports["different plans"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # tracing needs it, and one slow import is better than four

    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]), sys.argv[2]), RANKS, start_method="fork")
