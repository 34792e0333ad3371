"""`lp.trace`: from a PyTorch model to a graph."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from laplacer.problem import Graph
from laplacer.sources.options import DEFAULT_OPTIMIZER, OPTIMIZER_COPIES, Options
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.calls import Call, mode_fingerprint, model_fingerprint, state_names
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.graphs import graph_of
from laplacer.sources.tracing.program import Program


def trace(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
    optimizer: str | None = None,
    name: str | None = None,
) -> Graph:
    """The graph of `model(*args, **kwargs)`, and with `training` of its backward pass too.

    Only shapes and dtypes are used, so the model and its arguments may be on the meta device.
    The model is traced in its present `train()` or `eval()` mode. The loss is the output called
    `loss`, or else the first scalar. `optimizer` (Adam by default) sets the state kept per weight.
    """
    return trace_program(model, args, kwargs, training=training, optimizer=optimizer, name=name)[0]


def trace_program(
    model: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    training: bool,
    optimizer: str | None = None,
    name: str | None = None,
) -> tuple[Graph, Program]:
    """`trace`, with the program whose ops the graph describes."""
    optimizer = Options(optimizer=optimizer, training=training).optimizer or DEFAULT_OPTIMIZER
    parameters = [tensor for tensor in state_names(model) if isinstance(tensor, torch.nn.Parameter)]
    call = Call.of(model, args, kwargs)
    program = capture(model, call, training)
    dtypes = Counter(str(tensor.dtype).removeprefix("torch.") for tensor in parameters)
    info = {
        "source": "trace",
        "training": training,
        "optimizer": optimizer if training else None,
        "dtype": max(dtypes, key=dtypes.__getitem__, default=None),
        "inputs": call.describe(),
        "parameters": sum(tensor.numel() for tensor in parameters),
        "torch": str(torch.__version__),
        "model_fingerprint": model_fingerprint(model),
        "mode_fingerprint": mode_fingerprint(model),
    }
    if batch := find_batch(program, call):
        info["batch"] = batch.facts(training).as_info()
    if program.loss_index:
        info["loss_index"] = program.loss_index
    if assumptions := program.assumptions():
        info["assumes"] = assumptions
        warnings.warn(
            f"the work of {type(model).__name__} depends on its data, so the graph counts "
            f"{' and '.join(assumptions)}. Its plans can be studied, but `apply` cannot run them.",
            stacklevel=3,
        )
    size = batch.size if batch else call.batch_size
    copies = OPTIMIZER_COPIES[optimizer]
    name = name or type(model).__name__
    return graph_of(program, batch, copies, name=name, batch_size=size, info=info), program
