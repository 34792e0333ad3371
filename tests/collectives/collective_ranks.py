"""Forks the ranks of test_execution.py. Each writes, by topic and case, whether it agreed with torch."""

import json
import sys
from collections import defaultdict
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from laplacer import LaplacerError, collectives
from laplacer.collectives import Algorithm
from laplacer.collectives.execution import rank_hosts

ALGORITHMS = [
    Algorithm("binomial"),
    Algorithm("knomial", 3, segment_bytes=40),
    Algorithm("hierarchical", segment_bytes=64),
    Algorithm("ring"),
    Algorithm("ring", segment_bytes=16),
]


def draw(*shape, dtype=torch.int64):
    return torch.randint(1, 30, shape).to(dtype)


def compare_groups(report, rank, size):
    """Every group size, root and algorithm, on no elements, fewer than the ranks, and a prime number."""
    for members in (list(range(first, size)) for first in range(size)):
        group, hosts = dist.new_group(members), [member % 2 for member in members]
        if rank not in members:
            collectives.all_reduce(draw(3), group=group)
            continue
        for length, root in product((0, 2, 23), [None, *members]):
            given = draw(length)
            for name in ["all_reduce"] if root is None else ["reduce", "broadcast"]:
                expected, arguments = given.clone(), [] if root is None else [root]
                getattr(dist, name)(expected, *arguments, group=group)
                expected = given if name == "reduce" and rank != root else expected
                for algorithm in ALGORITHMS:
                    ours = given.clone()
                    getattr(collectives, name)(
                        ours, *arguments, group=group, algorithm=algorithm, hosts=hosts
                    )
                    report[name][f"{members} {root} {length} {algorithm}"] = torch.equal(ours, expected)


def compare_ops(report, size):
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        ours, op = draw(11), getattr(dist.ReduceOp, name)
        expected = ours.clone()
        dist.all_reduce(expected, op)
        collectives.all_reduce(ours, op)
        report["ops"][name] = torch.equal(ours, expected)
    for algorithm in ALGORITHMS:
        ours = torch.randn(37)
        expected, everyone = ours.clone(), [torch.empty(37) for _ in range(size)]
        dist.all_reduce(expected)
        collectives.all_reduce(ours, dist.ReduceOp.AVG, algorithm=algorithm)
        dist.all_gather(everyone, ours)
        report["ops"][f"AVG {algorithm}"] = torch.allclose(ours, expected / size, atol=1e-6)
        report["ops"][f"same bits {algorithm}"] = all(torch.equal(ours, other) for other in everyone)


def compare_layouts(report):
    tensors = {
        "scalar": draw(),
        "transposed": draw(3, 4).T,
        "strided": draw(12)[::3],
        "parameter": torch.nn.Parameter(draw(5, dtype=torch.float32)),
        "large": draw(300_001),
        **{str(dtype): draw(7, dtype=dtype) for dtype in (torch.bfloat16, torch.uint8, torch.complex64)},
    }
    for name, ours in tensors.items():
        expected = ours.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(expected)
        collectives.all_reduce(ours, algorithm="ring")
        report["layouts"][name] = torch.equal(ours, expected)


def find_hosts(report, rank, size):
    report["hosts"]["one machine"] = rank_hosts() == [0] * size
    group, ours = dist.new_group(), torch.tensor([rank])
    with (
        patch("socket.gethostname", return_value=f"machine{rank % 2}"),
        patch.object(dist, "P2POp", wraps=dist.P2POp) as calls,
    ):
        collectives.reduce(ours, 0, group=group)
    crossings = [call for call in calls.call_args_list if call.kwargs["group_peer"] % 2 != rank % 2]
    report["hosts"]["two machines"] = rank_hosts(group) == [r % 2 for r in range(size)]
    report["hosts"]["only leaders cross"] = len(crossings) == (rank < 2)
    report["hosts"]["sum"] = int(ours) == (rank or sum(range(size)))


def refuse(report, size):
    for words, call in {
        "not in the group": lambda: collectives.reduce(draw(1), size),
        "hosts has 1 entries": lambda: collectives.all_reduce(draw(1), hosts=["a"]),
        "BAND is not defined": lambda: collectives.all_reduce(torch.ones(1), dist.ReduceOp.BAND),
        "AVG is not defined": lambda: collectives.all_reduce(draw(1), dist.ReduceOp.AVG),
        "op = 'sum'": lambda: collectives.all_reduce(draw(1), "sum"),
        "no dense tensor": lambda: collectives.all_reduce(draw(1).to_sparse()),
    }.items():
        try:
            call()
            report["refusals"][words] = False
        except LaplacerError as error:
            report["refusals"][words] = words in str(error)


def main(rank, folder, size):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)
    torch.manual_seed(rank)
    report = defaultdict(dict)
    compare_groups(report, rank, size)
    compare_ops(report, size)
    compare_layouts(report)
    find_hosts(report, rank, size)
    refuse(report, size)
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[2])
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]), count), count, start_method="fork")
