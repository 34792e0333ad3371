"""The options that a graph is loaded with, and what an optimizer keeps per weight."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph

# Resident copies of a trained weight: itself, its gradient and the optimizer's slots.
OPTIMIZER_COPIES = {"sgd": 2, "momentum": 3, "rmsprop": 3, "adagrad": 3, "adam": 4, "adamw": 4}
DEFAULT_OPTIMIZER = "adam"
MAX_DIMENSION = 2**24
_DTYPES = {name: name for name in ("float16", "bfloat16", "float32", "float64")}
_DTYPES |= {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def optimizer_name(optimizer: object) -> str:
    name = str(optimizer).strip().casefold()
    if name not in OPTIMIZER_COPIES:
        raise LaplacerError(f"optimizer {optimizer!r} is not known. {suggest(name, OPTIMIZER_COPIES)}")
    return name


def dtype_name(dtype: object) -> str:
    name = str(dtype).strip().casefold().removeprefix("torch.")
    if name not in _DTYPES:
        raise LaplacerError(f"dtype {dtype!r} is not a floating-point type. {suggest(name, _DTYPES)}")
    return _DTYPES[name]


@dataclass
class Options:
    """What the user asked of a source. `None` leaves the choice to the source."""

    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: str | None = None
    optimizer: str | None = None
    training: bool | None = None

    def __post_init__(self) -> None:
        for key in ("batch_size", "sequence_length"):
            value = getattr(self, key)
            whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (whole and 1 <= value <= MAX_DIMENSION):
                raise LaplacerError(f"{key} = {value!r}. Give a whole number from 1 to {MAX_DIMENSION:,}.")
            setattr(self, key, value and int(value))
        if not isinstance(self.training, bool | None):
            raise LaplacerError(f"training = {self.training!r}. Give true or false.")
        self.dtype = None if self.dtype is None else dtype_name(self.dtype)
        self.optimizer = None if self.optimizer is None else optimizer_name(self.optimizer)
        if self.optimizer and self.training is False:
            raise LaplacerError(f"optimizer = {self.optimizer} has no use with training = false. Drop one.")

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def unlike(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """The given options that differ from what a source is."""
        return {key: value for key, value in self.given().items() if facts.get(key) != value}

    def refuse_unless(self, facts: Mapping[str, Any], reason: str) -> None:
        if unmet := self.unlike(facts):
            listed = ", ".join(f"{key} = {value}" for key, value in unmet.items())
            raise LaplacerError(f"cannot honour {listed}: {reason}")


def facts_of(graph: Graph) -> dict[str, Any]:
    """The options that a finished graph already meets."""
    return {"training": bool(graph.backward.any()), **graph.info, "batch_size": graph.batch_size}


def with_optimizer(graph: Graph, optimizer: str | None) -> Graph:
    """Count another optimizer's slots. A graph that does not name its own comes back unchanged."""
    present = str(graph.info.get("optimizer"))
    if optimizer in (None, present) or present not in OPTIMIZER_COPIES:
        return graph
    trained_bytes = (graph.state_bytes - graph.weight_bytes) / (OPTIMIZER_COPIES[present] - 1)
    state_bytes = graph.weight_bytes + trained_bytes * (OPTIMIZER_COPIES[str(optimizer)] - 1)
    return replace(graph, state_bytes=state_bytes, info={**graph.info, "optimizer": optimizer})


def adapt(graph: Graph, options: Options) -> Graph:
    """A graph from a file, with the one option that needs no new trace; the others must match."""
    graph = with_optimizer(graph, options.optimizer)
    options.refuse_unless(
        facts_of(graph), "the file's ops and sizes are fixed. Leave that out, or trace the model again."
    )
    return graph
