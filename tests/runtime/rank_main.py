"""What each process of test_processes.py runs: `rank_main.py SCENARIO ARGUMENT`."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import devices_of_ranks
from small_models import MODELS, assert_trains_alike, build, random_plan

import laplacer as lp


def train(device_type):
    devices = devices_of_ranks(device_type, int(os.environ["RANK"]), 2)
    for name in MODELS:
        for microbatches in {"resnet": (1, 2), "untidy": (2,)}.get(name, (1,)):
            placed = assert_trains_alike(name, devices, microbatches)
            own, whole = placed.state_dict(), placed.full_state_dict()
            assert len(own) < len(whole) and not any(tensor.is_meta for tensor in own.values())
            placed.load_state_dict(own)
            placed.load_state_dict(whole)

    model, draw = build("lstm")
    x = draw()[0][0]
    graph, expected = lp.trace(model, x), model(x)
    with pytest.raises(lp.LaplacerError, match="different plans"):
        lp.apply(model, random_plan(graph, 2, seed=dist.get_rank()), devices)
    with pytest.raises(lp.LaplacerError, match="3 devices, and this job 2 processes"):
        lp.apply(model, random_plan(graph, 3))
    plan = random_plan(graph, 2, microbatches=2)
    plan.device_memory[:] = plan.peak_memory  # no room to spare: copies are held back and waited for
    torch.testing.assert_close(lp.apply(model, plan, devices)(x), expected, check_device=False)
    skip_updates_together(devices)
    print(f"rank {dist.get_rank()} matches")


def skip_updates_together(devices):
    """One rank's gradient overflows, and both ranks' scalers must see it."""
    model, draw = build("resnet")
    args, _ = draw()
    placed = lp.apply(model, random_plan(lp.trace(model, args, training=True), 2), devices)
    own = [weight for weight in placed.parameters() if not weight.is_meta]
    placed.grad_scaler = scaler = torch.amp.GradScaler(own[0].device.type, init_scale=8.0)
    optimizer = torch.optim.SGD(placed.parameters(), lr=0.1)
    for overflows, scale in ((False, 8.0), (True, 4.0)):
        optimizer.zero_grad()
        if overflows and dist.get_rank() == 0:
            own[0].grad = torch.full_like(own[0], torch.inf)
        placed.step(*args)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale and all(weight.isfinite().all() for weight in own)


def lose_a_rank(store):
    """Rank 1 falls silent, and then dies."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    plan = random_plan(lp.trace(build("resnet")[0], *build("resnet")[1](), training=True), 2)
    args, _ = build("resnet")[1]()
    dist.barrier()
    hasty, patient = (lp.apply(build("resnet")[0], plan, ["cpu", "cpu"], timeout=limit) for limit in (5, 600))
    if rank == 0:
        with pytest.raises(lp.LaplacerError, match="lost contact"):
            hasty.step(*args)
        print("silence noticed", flush=True)
    dist.barrier()
    if rank == 1:
        os._exit(3)
    patient.step(*args)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
