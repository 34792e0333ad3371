"""Putting a model's outputs together from the parts of a batch, on every rank."""

from collections.abc import Sequence
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.call_kinds import BatchAxis, CallKind
from laplacer.runtime.engines.mesh import Mesh, broadcast, summed
from laplacer.runtime.engines.parts import Parts
from laplacer.runtime.engines.settings import Settings


def joined_outputs(
    results: Sequence[Sequence[Any]],
    kind: CallKind,
    parts: Parts,
    settings: Settings,
    mesh: Mesh,
    own_share: bool,
) -> Any:
    """The outputs for the whole batch.

    `results` has the leaves of each part's outputs. It is empty on ranks without the last stage.
    """
    program = parts.own[0].trace.program
    leaves, last = list(program.outputs), settings.pipeline - 1
    for index in kind.outputs:
        pieces = []
        for number, part in enumerate(parts.own):
            layout = part.trace.program.outputs[index].layout
            if results and results[number][index].shape != layout.shape:
                raise LaplacerError(
                    f"an output of shape {layout.shape} came out as {tuple(results[number][index].shape)}. "
                    "If an argument such as output_hidden_states asks for it, leave that out."
                )
            piece = results[number][index] if results else torch.empty(layout.shape, device=mesh.device)
            pieces.append(broadcast(piece.to(mesh.device, layout.dtype).contiguous(), mesh.pipeline, last))
        if axis := kind.output_axes.get(index):
            leaves[index] = _with_rows(pieces, axis, index, kind, parts, mesh, own_share)
        else:
            leaves[index] = _weighed(pieces, index, parts, mesh) if index in kind.weighed else pieces[0]
    return program.output_structure.fill(leaves)


def _with_rows(
    pieces: list[torch.Tensor],
    axis: BatchAxis,
    index: int,
    kind: CallKind,
    parts: Parts,
    mesh: Mesh,
    own_share: bool,
) -> torch.Tensor:
    # A model may squeeze the dimension of one sample away, so the shape comes from a larger batch.
    call = parts.own[0].call
    shape, samples = (
        kind.sized(call, 2).trace.program.outputs[index].layout.shape,
        2 * kind.samples_in(call.tensors),
    )
    sizes = [part.size for part in parts.own if part.size]
    own = [
        piece.reshape(axis.resized(shape, samples, size)) for piece, size in zip(pieces, sizes, strict=False)
    ]
    if own_share or mesh.data is None:
        return axis.join(own, sizes)
    shares, totals = [], [int(total) for total in parts.sizes.sum(axis=1) if total]
    for replica, total in enumerate(totals):
        is_own = replica == mesh.replica
        share = axis.join(own, sizes) if is_own else pieces[0].new_empty(axis.resized(shape, samples, total))
        shares.append(broadcast(share.contiguous(), mesh.data, replica))
    return axis.join(shares, totals)


def _weighed(pieces: list[torch.Tensor], index: int, parts: Parts, mesh: Mesh) -> torch.Tensor:
    """Join an output that holds no samples. Floats are weighted, and integers added if they are sums."""
    first = pieces[0]
    if any(piece.shape != first.shape for piece in pieces):
        raise LaplacerError(f"an output of shape {tuple(first.shape)} cannot be put together from the parts.")
    if not (first.is_floating_point() or parts.are_sums[index]):
        return broadcast(first, mesh.data, 0)
    total = torch.zeros_like(first, dtype=torch.float64 if first.is_floating_point() else torch.int64)
    for piece, part in zip(pieces, parts.own, strict=True):
        if weight := part.weights[index]:
            total += piece.double() * weight if first.is_floating_point() else piece
    return summed(total, mesh.data).to(first.dtype)
