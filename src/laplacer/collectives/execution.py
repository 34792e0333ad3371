"""Running a schedule over the point-to-point calls of `torch.distributed`."""

import hashlib
import socket
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from laplacer.collectives.schedules import Algorithm, schedule
from laplacer.collectives.trees import host_labels
from laplacer.errors import LaplacerError

Group = dist.ProcessGroup | None
Hosts = Sequence[Hashable] | None
_Message = tuple[bool, int, int, bool]  # whether this rank sends it, the peer, the piece, whether it combines

_COMBINERS: list[tuple[Any, Callable[..., torch.Tensor]]] = [
    (dist.ReduceOp.SUM, torch.add),
    (dist.ReduceOp.AVG, torch.add),
    (dist.ReduceOp.PRODUCT, torch.mul),
    (dist.ReduceOp.MIN, torch.minimum),
    (dist.ReduceOp.MAX, torch.maximum),
    (dist.ReduceOp.BAND, torch.bitwise_and),
    (dist.ReduceOp.BOR, torch.bitwise_or),
    (dist.ReduceOp.BXOR, torch.bitwise_xor),
]
_NCCL_OPS = (
    dist.ReduceOp.SUM,
    dist.ReduceOp.AVG,
    dist.ReduceOp.PRODUCT,
    dist.ReduceOp.MIN,
    dist.ReduceOp.MAX,
)
_NCCL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
_known_hosts: WeakKeyDictionary[Any, dict[str, list[int]]] = WeakKeyDictionary()


def reduce(
    tensor: torch.Tensor,
    dst: int,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    *,
    algorithm: Algorithm | str = "hierarchical",
    hosts: Hosts = None,
) -> None:
    """As `dist.reduce`, but ranks other than `dst` keep their tensors.

    `hosts` labels each rank of the group, and by default their host names are compared.
    """
    _run("reduce", tensor, dst, op, group, algorithm, hosts)


def broadcast(
    tensor: torch.Tensor,
    src: int,
    group: Group = None,
    *,
    algorithm: Algorithm | str = "hierarchical",
    hosts: Hosts = None,
) -> None:
    """As `dist.broadcast`."""
    _run("broadcast", tensor, src, dist.ReduceOp.SUM, group, algorithm, hosts)


def all_reduce(
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    *,
    algorithm: Algorithm | str = "hierarchical",
    hosts: Hosts = None,
) -> None:
    """As `dist.all_reduce`. Every rank ends with the same bits. Over NCCL, the ring is NCCL's own."""
    _run("all_reduce", tensor, None, op, group, algorithm, hosts)


def rank_hosts(group: Group = None, device: torch.device | str = "cpu") -> list[int]:
    """A number per rank, equal for ranks with one host name.

    All ranks make the first call together, for each type of device: a group may have a back end for each.
    """
    group, kind = _resolved(group), torch.device(device).type
    known = _known_hosts.setdefault(group, {})
    if kind not in known:
        digest = hashlib.sha256(socket.gethostname().encode()).digest()
        own = torch.tensor([int.from_bytes(digest[:7])], device=device)
        gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, own, group)
        numbers: dict[int, int] = {}
        known[kind] = [numbers.setdefault(int(name), len(numbers)) for name in gathered]
    return list(known[kind])


def _resolved(group: Group) -> Any:
    if not dist.is_initialized():
        raise LaplacerError("there is no process group. Call torch.distributed.init_process_group first.")
    return dist.group.WORLD if group is None else group


@torch.no_grad()
def _run(
    collective: str, tensor: torch.Tensor, root: int | None, op: Any, group: Any, algorithm: Any, hosts: Hosts
) -> None:
    group = _resolved(group)
    if (rank := dist.get_rank(group)) < 0:
        return  # as in torch, a rank outside the group does nothing
    members, combine = dist.get_process_group_ranks(group), _combiner(op, tensor)
    if root is not None and root not in members:
        raise LaplacerError(f"the root is rank {root!r}, which is not in the group. Choose from {members}.")
    # gloo's own collectives take a GPU's tensors, but its sends and receives do not.
    over_gloo = f"{tensor.device.type}:gloo" in dist.get_backend_config(group)
    wire = torch.device("cpu") if over_gloo else tensor.device
    # Asked even when `hosts` is given: NCCL wants a group's first call to come from all its ranks.
    found = rank_hosts(group, wire)
    if hosts is not None and len(hosts) != len(members):
        raise LaplacerError(f"hosts has {len(hosts)} entries. Give one for each of the {len(members)} ranks.")
    group_root = 0 if root is None else members.index(root)
    labels = tuple(found) if hosts is None else host_labels(hosts)
    if collective == "all_reduce" and _is_left_to_nccl(tensor, op, group, algorithm):
        work = tensor.contiguous()
        dist.all_reduce(work, op, group)
        if work is not tensor:
            tensor.copy_(work)
        return
    pieces, steps = _own_steps(collective, tensor.nbytes, labels, algorithm, group_root, rank)

    gets_result = collective != "reduce" or rank == group_root
    work = tensor.to(wire, copy=not gets_result).contiguous()
    parts = work.view(-1).tensor_split(pieces)
    for messages in steps:
        _exchange(messages, parts, combine, group)
    if gets_result and op == dist.ReduceOp.AVG:
        work /= len(members)
    if gets_result and work is not tensor:
        tensor.copy_(work)


def _is_left_to_nccl(tensor: torch.Tensor, op: Any, group: Any, algorithm: Any) -> bool:
    """The time that a plan counts for a ring is that of NCCL's kernel, which single messages do not reach."""
    name = algorithm.name if isinstance(algorithm, Algorithm) else algorithm
    over_nccl = f"{tensor.device.type}:nccl" in dist.get_backend_config(group)
    return name == "ring" and over_nccl and tensor.dtype in _NCCL_DTYPES and op in _NCCL_OPS


def _combiner(op: Any, tensor: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Refuses before any message, so that no rank is left waiting for one that has failed."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise LaplacerError(f"the {type(tensor).__name__} to send is no dense tensor. Give a dense tensor.")
    for known, combine in _COMBINERS:
        if op == known:
            probe = tensor.new_empty(1)
            try:
                combine(probe, probe, out=probe)
                if op == dist.ReduceOp.AVG:
                    probe /= 1
            except RuntimeError:
                raise LaplacerError(f"{known.name} is not defined on {tensor.dtype}. Convert it.") from None
            return combine
    names = ", ".join(known.name for known, _ in _COMBINERS)
    raise LaplacerError(f"op = {op!r}. Give one of torch.distributed.ReduceOp's {names}.")


@lru_cache(maxsize=1024)
def _own_steps(
    collective: str, nbytes: int, hosts: tuple[Hashable, ...], algorithm: Any, root: int, rank: int
) -> tuple[int, list[list[_Message]]]:
    whole = schedule(collective, nbytes, hosts, algorithm, root)
    own = (whole.source == rank) | (whole.target == rank)
    columns = (
        whole.step,
        whole.source == rank,
        whole.source + whole.target - rank,
        whole.piece,
        whole.combines,
    )
    rows = zip(*(column[own].tolist() for column in columns), strict=True)
    return whole.pieces, [[row[1:] for row in step] for _, step in groupby(rows, key=lambda row: row[0])]


def _exchange(
    messages: list[_Message], parts: Sequence[torch.Tensor], combine: Callable[..., torch.Tensor], group: Any
) -> None:
    """One step. Pieces are combined in the schedule's order, so a run repeats bit for bit."""
    calls, arrivals = [], []
    for sends, peer, piece, combines in messages:
        buffer = parts[piece]
        if not buffer.numel():
            continue
        if combines and not sends:
            buffer = torch.empty_like(buffer)
            arrivals.append((parts[piece], buffer))
        calls.append(dist.P2POp(dist.isend if sends else dist.irecv, buffer, group=group, group_peer=peer))
    for request in dist.batch_isend_irecv(calls) if calls else ():
        request.wait()
    for own, arrived in arrivals:
        combine(own, arrived, out=own)
