"""The options that a graph is loaded with, and what an optimizer keeps per weight."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph

# Resident copies of a trained weight: itself, its gradient and the optimizer's slots.
OPTIMIZER_COPIES = {"sgd": 2, "momentum": 3, "rmsprop": 3, "adagrad": 3, "adam": 4, "adamw": 4}
OPTIMIZER_COPIES |= {"fused_adam": 4, "fused_adamw": 4}  # made with `fused=True`
# Further copies during the update. By default these update all weights at once on CUDA (`foreach`).
UPDATE_COPIES = {"rmsprop": 1, "adagrad": 2, "adam": 1, "adamw": 1}
DEFAULT_OPTIMIZER = "adam"
MAX_DIMENSION = 2**24
AUTO = "auto"  # as a dtype: the one that a Hugging Face config names
KERNEL_OPTIONS = ("tf32", "compiled")  # these change op times, but no op
JOB_OPTIONS = ("lora_rank", "lora_targets", "new_tokens")  # these change what is done with the model
_DTYPES = {name: name for name in ("float16", "bfloat16", "float32", "float64")}
_DTYPES |= {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def optimizer_name(optimizer: object) -> str:
    name = str(optimizer).strip().casefold()
    if name not in OPTIMIZER_COPIES:
        raise LaplacerError(f"optimizer {optimizer!r} is not known. {suggest(name, OPTIMIZER_COPIES)}")
    return name


def _plain(dtype: object) -> str:
    return str(dtype).strip().casefold().removeprefix("torch.")


def dtype_name(dtype: object) -> str:
    known = _DTYPES | {AUTO: AUTO}
    if (name := _plain(dtype)) not in known:
        raise LaplacerError(f"dtype {dtype!r} is not a floating-point type. {suggest(name, known)}")
    return known[name]


def autocast_name(dtype: object) -> str:
    if (name := _DTYPES.get(_plain(dtype))) not in ("bfloat16", "float16"):
        raise LaplacerError(f"autocast = {dtype!r}. Give bfloat16 or float16, or leave it out for none.")
    return name


def _target_names(given: object) -> list[str]:
    names = given.strip().strip("[]").split(",") if isinstance(given, str) else given
    if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
        plain = {name.strip(" '\"") for name in names}
        if plain and all(plain):
            return sorted(plain)
    raise LaplacerError(
        f"lora_targets = {given!r}. Give names of layers, as in q_proj,v_proj, or all-linear."
    )


@dataclass
class Options:
    """What the user asked of a source. `None` leaves the choice to the source."""

    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: str | None = None
    optimizer: str | None = None
    training: bool | None = None
    autocast: str | None = None
    tf32: bool | None = None
    compiled: bool | None = None
    lora_rank: int | None = None
    lora_targets: Any = None  # names, in a list or with commas between them
    new_tokens: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.new_tokens, Integral) and not self.new_tokens:
            self.new_tokens = None
        for key in ("batch_size", "sequence_length", "lora_rank", "new_tokens"):
            value = getattr(self, key)
            whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (whole and 1 <= value <= MAX_DIMENSION):
                raise LaplacerError(f"{key} = {value!r}. Give a whole number from 1 to {MAX_DIMENSION:,}.")
            setattr(self, key, value and int(value))
        for key in ("training", *KERNEL_OPTIONS):
            if not isinstance(getattr(self, key), bool | None):
                raise LaplacerError(f"{key} = {getattr(self, key)!r}. Give true or false.")
        self.autocast = None if self.autocast is None else autocast_name(self.autocast)
        self.dtype = None if self.dtype is None else dtype_name(self.dtype)
        self.optimizer = None if self.optimizer is None else optimizer_name(self.optimizer)
        self.lora_targets = None if self.lora_targets is None else _target_names(self.lora_targets)
        if self.lora_targets and not self.lora_rank:
            raise LaplacerError(
                f"lora_targets = {self.lora_targets} needs a rank. Add lora_rank, such as 16."
            )
        if self.new_tokens and (self.training or self.optimizer):
            clash = "training = true" if self.training else f"optimizer = {self.optimizer}"
            raise LaplacerError(f"new_tokens = {self.new_tokens} is for inference, unlike {clash}. Drop one.")
        self.training = False if self.new_tokens else self.training
        if self.optimizer and self.training is False:
            raise LaplacerError(f"optimizer = {self.optimizer} has no use with training = false. Drop one.")

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def for_ops(self) -> "Options":
        """These options without `KERNEL_OPTIONS`, which change no op and can be set on a finished graph."""
        return replace(self, tf32=None, compiled=None)

    def refuse_auto_dtype(self) -> None:
        if self.dtype == AUTO:
            raise LaplacerError(
                "cannot honour dtype = auto: only an hf: model has a config that names one. "
                "Give the dtype, or leave it out."
            )

    def refuse_lora(self) -> None:
        if self.lora_rank:
            raise LaplacerError(
                f"cannot honour lora_rank = {self.lora_rank}: adapters are added only to a Hugging Face "
                "model. Give hf:<model id>, or a factory that adds them itself."
            )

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
    """The graph with another optimizer's state. One that does not name its own comes back unchanged."""
    present = str(graph.info.get("optimizer"))
    if optimizer in (None, present) or present not in OPTIMIZER_COPIES:
        return graph
    trained_bytes = (graph.state_bytes - graph.weight_bytes) / (OPTIMIZER_COPIES[present] - 1)
    state_bytes = graph.weight_bytes + trained_bytes * (OPTIMIZER_COPIES[str(optimizer)] - 1)
    return replace(graph, state_bytes=state_bytes, info={**graph.info, "optimizer": optimizer})


def with_kernels(graph: Graph, options: Options) -> Graph:
    """Set `tf32` and `compiled`, where they are given."""
    present = {"compiled": False, **graph.info}
    changed = {key: value for key, value in options.unlike(present).items() if key in KERNEL_OPTIONS}
    if changed and ("profile" in present or not np.isnan(graph.seconds).any()):
        Options(**changed).refuse_unless(present, "its op times are measured, not estimated. Leave that out.")
    return replace(graph, info={**graph.info, **changed}) if changed else graph


def adapt(graph: Graph, options: Options) -> Graph:
    """Apply the options to a graph from a file. Only the optimizer can change; all others must match."""
    if options.dtype == AUTO and "config_dtype" in graph.info:
        options = replace(options, dtype=graph.info["config_dtype"] or "float32")
    graph = with_optimizer(graph, options.optimizer)
    options.refuse_unless(
        facts_of(graph), "the file's ops and sizes are fixed. Leave that out, or trace the model again."
    )
    return graph
