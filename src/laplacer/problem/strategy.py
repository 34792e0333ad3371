"""A strategy: how a job is shared out by data, tensor and pipeline parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import Any

from pydantic import ConfigDict, with_config

from laplacer.errors import LaplacerError, suggest

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
RECOMPUTED = ("none", "selective", "full")
_COUNTS = ("data", "tensor", "pipeline", "microbatch_size", "shard_size", "virtual_stages")


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Strategy:
    """What `place` is asked for, or has chosen. It searches the fields that are left out.

    `data`, `tensor` and `pipeline` are degrees, whose product is the number of devices used.
    `zero` says what `data` shards: 0 nothing, 1 the optimizer's state, 2 gradients too, 3 weights too.
    `shard_size` ranks share one copy of that; fewer than `data` is hybrid sharding.
    `microbatch_size` is the samples in one pass of one replica.
    `recompute` is "none", "selective", "full", or how many of a stage's blocks are recomputed in full.
    `schedule` is one of `SCHEDULES`. Each rank of the pipeline runs `virtual_stages` stages, and
    `stage_blocks` has the number of blocks in each, from first to last.
    `sequence_parallel` also splits what lies between tensor-parallel layers, by position.
    `offload` keeps weights, gradients and the optimizer's state on the host.
    """

    data: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    zero: int | None = None
    microbatch_size: int | None = None
    recompute: int | str | None = None
    schedule: str | None = None
    offload: bool | None = None
    shard_size: int | None = None
    sequence_parallel: bool | None = None
    virtual_stages: int | None = None
    stage_blocks: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for key in _COUNTS:
            self._check(key, _whole(getattr(self, key), least=1), "a whole number from 1")
        self._check("zero", _whole(self.zero, least=0, most=3), "0, 1, 2 or 3")
        self._check("schedule", _word(self.schedule, SCHEDULES), f"one of {', '.join(SCHEDULES)}")
        recomputed = _word(self.recompute, RECOMPUTED) or _whole(self.recompute, least=0)
        wanted = f"one of {', '.join(RECOMPUTED)}, or a number of blocks"
        self._check("recompute", "none" if recomputed == 0 else recomputed, wanted)
        for key in ("offload", "sequence_parallel"):
            self._check(
                key, value if isinstance(value := getattr(self, key), bool) else None, "true or false"
            )
        listed = self.stage_blocks if isinstance(self.stage_blocks, Sequence) else ()
        counts = tuple(_whole(count, least=0) for count in listed)
        self._check(
            "stage_blocks", counts if counts and None not in counts else None, "a list of whole numbers"
        )

    def _check(self, key: str, understood: Any, wanted: str) -> None:
        if understood is None and (given := getattr(self, key)) is not None:
            raise LaplacerError(f"strategy.{key} = {given!r}. Give {wanted}, or leave it out to be searched.")
        object.__setattr__(self, key, understood)

    def __repr__(self) -> str:
        return f"Strategy({', '.join(f'{key}={value!r}' for key, value in given_fields(self).items())})"


def given_fields(strategy: Strategy) -> dict[str, Any]:
    return {key: value for key, value in asdict(strategy).items() if value is not None}


def as_strategy(given: object) -> Strategy:
    """The `Strategy` for what `place` was given: a `Strategy`, "auto", or a dict of fields."""
    if isinstance(given, Strategy):
        return given
    if _word(given, ("auto",)):
        return Strategy()
    if not isinstance(given, Mapping):
        raise LaplacerError(f"strategy = {given!r}. Give 'auto', or a laplacer.Strategy.")
    known = [field.name for field in fields(Strategy)]
    for key in given:
        if key not in known:
            raise LaplacerError(f"a strategy has no field {key!r}. {suggest(str(key), known)}")
    return Strategy(**given)


def _whole(value: object, least: int, most: int = 2**31) -> int | None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        return None
    return int(value) if least <= int(value) <= most else None


def _word(value: object, words: Sequence[str]) -> str | None:
    word = value.strip().casefold() if isinstance(value, str) else None
    return word if word in words else None
