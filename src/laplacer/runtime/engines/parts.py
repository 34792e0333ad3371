"""One call's micro-batches on this replica, each with its weight in the whole batch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from laplacer.errors import LaplacerError
from laplacer.lowering.batch import share_out
from laplacer.runtime.draws import call_seed
from laplacer.runtime.engines.call_kinds import CallKind
from laplacer.runtime.engines.loss_weights import cannot_weigh, check_denominators_add_up, part_weights
from laplacer.runtime.engines.mesh import Mesh
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.engines.twin import Trace
from laplacer.runtime.totals import Fetch
from laplacer.sources.tracing.calls import Call

_ENTRIES_COMPARED = 1024  # of each input, to tell whether two ranks have the same batch


class Part(NamedTuple):
    """One micro-batch of this replica."""

    call: Call
    size: int  # 0 for a filler: with a short batch, all ranks must still make equally many passes
    trace: Trace
    weights: dict[int, float]  # of the outputs that hold no samples
    seed: int


@dataclass
class Parts:
    own: list[Part]
    sizes: np.ndarray  # by replica and micro-batch
    are_sums: dict[int, bool]  # by weighed output


def cut_batch(
    call: Call, kind: CallKind, settings: Settings, mesh: Mesh, own_share: bool, fetch: Fetch
) -> Parts:
    """Cut the call into this replica's parts. All ranks must call it.

    With `own_share`, the call holds only this replica's samples.
    """
    tensors, count = call.tensors, settings.microbatches
    samples = _checked_size(call, kind, -(-kind.size // settings.data) if own_share else kind.size)
    fewest = kind.facts.fewest_samples if kind.facts else 1
    shares = share_out(samples, 1 if own_share else settings.data, count, fewest)
    rows = shares[0 if own_share else mesh.replica]
    calls = [
        call.with_tensors(
            {name: axis.cut(tensors[name], samples, own) for name, axis in kind.input_axes.items()}
        )
        for own in rows or shares[0][:1]
    ]
    once, twice = (kind.sized(calls[0], copies).terms if kind.weighed else {} for copies in (1, 2))
    table = np.zeros((count, 1 + 2 * sum(map(len, once.values()))))
    for number, own in enumerate(rows):
        found = [_denominators(calls[number], len(own), copies, kind, fetch) for copies in (1, 2)]
        if any(2 * len(each) + 1 != table.shape[1] for each in found):
            raise cannot_weigh("the number of the loss's terms depends on the batch's size")
        if kind.is_exact and not kind.adds_up and found[0] != found[1]:
            thrice = _denominators(calls[number], len(own), 3, kind, fetch)
            check_denominators_add_up(found[0], found[1], thrice)
            kind.adds_up = True
        table[number] = [len(own), *np.transpose(found).ravel()]

    seed = call_seed() % 2**52 if kind.is_random else 0
    everyone = mesh.gather([seed, checksum(call), *table.ravel()])
    check_same_batch(everyone[..., 1], own_share)
    table = everyone[0, :, 0, 2:].reshape(settings.data * count, -1)
    sizes, denominators, weights = table[:, 0], np.stack([table[:, 1::2], table[:, 2::2]], -1), {}
    for index, terms in once.items():
        own_terms, denominators = denominators[:, : len(terms)], denominators[:, len(terms) :]
        weights[index] = part_weights(sizes, own_terms, terms, twice[index], kind.is_exact)

    by_replica = sizes.astype(int).reshape(settings.data, count)
    parts = []
    for number in range(count if settings.pipeline > 1 else int(by_replica.any(axis=0).sum())):
        own_call, place = calls[number if number < len(calls) else 0], mesh.replica * count + number
        own_weights = {index: float(each[place]) for index, each in weights.items()}
        own_seed = hash((int(everyone[0, 0, 0, 0]), place))
        parts.append(Part(own_call, int(sizes[place]), kind.sized(own_call).trace, own_weights, own_seed))
    return Parts(
        parts, by_replica, {index: bool((each == np.sign(sizes)).all()) for index, each in weights.items()}
    )


def _checked_size(call: Call, kind: CallKind, most: int) -> int:
    samples = kind.samples_in(call.tensors)
    if not 0 < samples <= most:
        raise LaplacerError(
            f"this call has {samples} samples, and the plan takes 1 to {most}. With own_share=True each "
            "replica passes only its own samples, and without it the whole batch."
        )
    for name, axis in kind.input_axes.items():
        length, planned = call.tensors[name].shape[axis.dim], kind.trace.program.inputs[name].results[0]
        is_one_each = planned is not None and planned.layout.shape[axis.dim] == kind.size
        if length % (samples * axis.copies) or (is_one_each and length != samples):
            raise LaplacerError(f"input {name!r} has {length} rows, but the batch has {samples} samples.")
    return samples


class _Repeated(dict[str, torch.Tensor]):
    """Repeats only the inputs that are asked for."""

    def __init__(self, make: Callable[[str], torch.Tensor]) -> None:
        self._make = make

    def __missing__(self, name: str) -> torch.Tensor:
        return self._make(name)


def _denominators(call: Call, samples: int, copies: int, kind: CallKind, fetch: Fetch) -> list[float]:
    """The denominators of all terms, for a batch that is the call's, repeated `copies` times."""

    def repeated(name: str) -> torch.Tensor:
        tensor, axis = call.tensors[name], kind.input_axes.get(name)
        return axis.join([tensor] * copies, [samples] * copies) if axis else tensor

    if not kind.weighed:
        return []
    sized = kind.sized(call, copies)
    totals = sized.totals(_Repeated(repeated), fetch, torch.device("cpu"))
    return [term.denominator(totals) for terms in sized.terms.values() for term in terms]


def checksum(call: Call) -> float:
    flat = (tensor.detach().flatten() for tensor in call.tensors.values())
    picked = (each[:: len(each) // _ENTRIES_COMPARED | 1].cpu().to(torch.complex128) for each in flat)
    return zlib.crc32(b"".join(each.numpy().tobytes() for each in picked))


def check_same_batch(checksums: np.ndarray, own_share: bool) -> None:
    if (checksums != (checksums[:1, :, :1] if own_share else checksums.flat[0])).any():
        raise LaplacerError(
            "the ranks of one replica were given different samples. Choose each rank's by `placed.replica`."
            if own_share
            else "the ranks were given different batches. Give all of them the same whole batch, or pass "
            "own_share=True to `apply` and choose each rank's samples by `placed.replica`."
        )
