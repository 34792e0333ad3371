"""A device type's kernel-time model, and its file. Nothing in it depends on a matrix."""

import json
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from laplacer.problem.files import PathLike, Record, check_version, located, read_json, validate, write_atomic
from laplacer.problem.units import Amount
from laplacer.spmv.formats import FORMATS
from laplacer.spmv.structure import TERMS

FORMAT, VERSION = "laplacer-spmv-model", 1
FOOTPRINTS = tuple(mib * 2**20 for mib in (1, 12, 24, 48, 96))
OVERLAP = 2  # the norm that joins compute and memory time: 1 would add them, infinity take the longer


class Prices(NamedTuple):
    """Seconds per product, per counted [format, term], and per byte at each of `FOOTPRINTS`."""

    start: float
    terms: NDArray
    per_byte: NDArray

    def seconds(self, counts: NDArray, traffic: NDArray, footprint: NDArray | float) -> NDArray:
        """Kernel time [..., format] = launch + ‖compute, memory‖.

        A byte's price depends on the `footprint`, the bytes that compete for the device's caches.
        """
        launch = counts[..., 0] * self.terms[:, 0]
        compute = np.einsum("...ft,ft->...f", counts[..., 1:], self.terms[:, 1:])
        memory = traffic * np.interp(np.log(np.maximum(footprint, 1)), np.log(FOOTPRINTS), self.per_byte)
        return launch + (compute**OVERLAP + memory**OVERLAP) ** (1 / OVERLAP)


class Rates(Record):
    """`Prices` as they are written in a file."""

    start: Amount
    terms: dict[str, dict[str, Amount]]
    per_byte: Annotated[list[Amount], Field(min_length=len(FOOTPRINTS), max_length=len(FOOTPRINTS))]

    @model_validator(mode="after")
    def _require_every_price(self) -> "Rates":
        for name in FORMATS:
            if set(self.terms.get(name, ())) != set(TERMS):
                raise ValueError(f"terms.{name} must price exactly {', '.join(TERMS)}. Fit the model again.")
        return self

    @classmethod
    def of(cls, prices: Prices) -> "Rates":
        rows = (dict(zip(TERMS, row, strict=True)) for row in prices.terms.tolist())
        terms = dict(zip(FORMATS, rows, strict=True))
        return cls(start=prices.start, terms=terms, per_byte=prices.per_byte.tolist())

    def prices(self) -> Prices:
        terms = np.array([[self.terms[name][term] for term in TERMS] for name in FORMATS])
        return Prices(self.start, terms, np.array(self.per_byte))


class DeviceModel(Record):
    """Prices for one device `alone`, and for each of `team` threads running `together`.

    `latency` and `transfer_per_byte` price one copy between the host and the device.
    """

    kind: str
    fitted: bool
    alone: Rates
    together: Rates
    team: Annotated[int, Field(ge=1)] = 1
    latency: Amount = 0.0
    transfer_per_byte: Amount = 0.0

    def save(self, path: PathLike) -> None:
        write_atomic(path, json.dumps({"format": FORMAT, "version": VERSION, **self.model_dump()}, indent=1))

    @classmethod
    def load(cls, path: PathLike) -> "DeviceModel":
        data = read_json(path)
        with located(path):
            return validate(cls, check_version(data, FORMAT, VERSION))


def prices_among(model: DeviceModel, threads: int) -> Prices:
    """Linear in the threads up to the model's `team`. Past it they share a fixed memory bandwidth."""
    alone, together = model.alone.prices(), model.together.prices()
    weight = min((threads - 1) / max(model.team - 1, 1), 1)
    start, terms, per_byte = (a + weight * (b - a) for a, b in zip(alone, together, strict=True))  # type: ignore[operator]
    crowding = max(threads / model.team, 1)
    return Prices(start * crowding, terms, per_byte * crowding)


def typical_cpu(kind: str = "cpu") -> DeviceModel:
    """Round figures from fits of one server core. They plan small matrices, and a fit starts from them."""
    nanoseconds = {  # in the order of TERMS
        "csr": (3000, 1.6, 0.6, 1, 0.1, 1.5, 0.1, 0.3, 0.8, 5.0),
        "coo": (3000, 0.4, 1.3, 1, 0.1, 0.5, 1.6, 0.5, 0.8, 10.0),
        "ell": (3000, 1.3, 0.5, 1, 0.1, 0.05, 0.02, 0.5, 0.8, 10.0),
        "dia": (3000, 0.6, 0.3, 5, 0.1, 0.05, 0.02, 0.5, 0.8, 10.0),
        "hyb": (4000, 1.5, 0.5, 1, 2.0, 1.2, 0.1, 0.5, 0.8, 10.0),
    }
    terms = np.array([nanoseconds[name] for name in FORMATS]) * 1e-9
    alone = Prices(8e-6, terms, 1 / np.array([60e9, 45e9, 35e9, 28e9, 25e9]))
    together = Prices(80e-6, terms, alone.per_byte * 1.3)
    return DeviceModel(kind=kind, fitted=False, alone=Rates.of(alone), together=Rates.of(together), team=2)


def from_datasheet(kind: str, bandwidth: float, launch: float) -> DeviceModel:
    """An accelerator known only by its memory bandwidth and launch overhead: assumed, not measured.

    Bytes stream at that bandwidth, and a read of x that misses a cache of 1 MiB fetches a 32-byte
    sector. CSR idles lanes on ragged rows, and COO adds atomically, each priced as further bytes.
    """
    extra_bytes = {"csr": {"ragged": 64, "rows": 16}, "coo": {"slots": 16}, "hyb": {"tail": 16}}
    terms = np.array([[{"middle": 32, **extra_bytes.get(f, {})}.get(t, 0) for t in TERMS] for f in FORMATS])
    terms = terms / bandwidth
    terms[:, 0] = [launch * (2 if name in ("coo", "hyb") else 1) for name in FORMATS]
    rates = Rates.of(Prices(0.0, terms, np.full(len(FOOTPRINTS), 1 / bandwidth)))
    return DeviceModel(kind=kind, fitted=False, alone=rates, together=rates)
