"""`lp.trace`: from a PyTorch model to a graph."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from laplacer.errors import USE_DISPATCH, LaplacerError
from laplacer.problem import Graph
from laplacer.problem.earlier_plans import TRACE_VERSION
from laplacer.sources.options import AUTO, DEFAULT_OPTIMIZER, OPTIMIZER_COPIES, Options
from laplacer.sources.tracing.attention import has_grouped_heads_without_flash
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.block_copies import with_skipped_blocks
from laplacer.sources.tracing.block_skipping import BlockRun, block_runs
from laplacer.sources.tracing.calls import Call, mode_fingerprint, model_fingerprint, state_names
from laplacer.sources.tracing.capture import UNSCALED, capture
from laplacer.sources.tracing.generation import trace_generation
from laplacer.sources.tracing.graphs import graph_of
from laplacer.sources.tracing.program import Program
from laplacer.sources.tracing.transformer_facts import transformer_facts


def trace(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
    optimizer: str | None = None,
    name: str | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    tf32: bool | None = None,
    compiled: bool | None = None,
    new_tokens: int = 0,
) -> Graph:
    """The graph of `model(*args, **kwargs)`, and with `training` of its backward pass too.

    Only shapes and dtypes are used, so the model and its arguments may be on the meta device.
    The model is traced in its present `train()` or `eval()` mode. The loss is the output called
    `loss`, or else the first scalar. `optimizer` (Adam by default) sets the state kept per weight.

    `autocast` is "bfloat16" or "float16", by CUDA's rules. `tf32` and `compiled` change only op times.
    The weights keep the model's own dtype, so `dtype` is "auto" or that one.

    With `new_tokens`, the call is the prefill of a generation, and the graph counts its key-value cache.
    """
    options: dict[str, Any] = {"dtype": dtype, "autocast": autocast, "tf32": tf32, "compiled": compiled}
    options |= {"training": training, "optimizer": optimizer, "name": name, "new_tokens": new_tokens}
    runs = [] if new_tokens else block_runs(model)  # each block has its own part of a key-value cache
    # If a block was skipped that is no copy, the model may fail, and only a whole trace can tell.
    with suppress(LaplacerError) if runs else nullcontext():
        with ExitStack() as stack:
            for run in runs:
                stack.enter_context(run.skipping())
            short, program = trace_program(model, args, kwargs, **options)
        if graph := _completed(short, program, [run for run in runs if run.skipped]):
            return graph
    return trace_program(model, args, kwargs, **options)[0]


def _completed(graph: Graph, program: Program, runs: list[BlockRun]) -> Graph | None:
    """The graph with the runs' skipped blocks, or `None` unless it is certain what they would have done."""
    has_side_effects = bool(set(program.caveats) - {UNSCALED})
    checking = [f"{op.module}." for check in program.mask_checks for op in check.ops]
    for run in runs:
        has_mask_checks = any(module.startswith(f"{run.paths[1]}.") for module in checking)
        if has_side_effects or has_mask_checks or not run.were_copies(program.reads):
            return None
        if (longer := with_skipped_blocks(graph, run.paths)) is None:
            return None
        graph = longer
    return graph


def trace_program(
    model: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    training: bool,
    optimizer: str | None = None,
    name: str | None = None,
    **more: Any,
) -> tuple[Graph, Program]:
    """`trace`, with the program whose ops the graph describes."""
    options = Options(optimizer=optimizer, training=training, **more)
    optimizer = options.optimizer or DEFAULT_OPTIMIZER
    parameters = [tensor for tensor in state_names(model) if isinstance(tensor, torch.nn.Parameter)]
    dtypes = Counter[str]()
    for tensor in parameters:  # by size, since float32 adapters may outnumber the other weights
        dtypes[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    dtype = max(dtypes, key=dtypes.__getitem__, default=None)
    if options.dtype not in (None, AUTO, dtype):
        raise LaplacerError(
            f"cannot honour dtype = {options.dtype}: the model's weights are {dtype}. "
            f"Cast it first, with `model.to(torch.{options.dtype})`."
        )
    call = replace(Call.of(model, args, kwargs), autocast=Autocast.for_trace(options.autocast))
    generation = trace_generation(model, call, options.new_tokens) if options.new_tokens else None
    program = generation.prefill if generation else capture(model, call, training)
    info = {
        "source": "trace",
        "trace_version": TRACE_VERSION,
        "training": training,
        "optimizer": optimizer if training else None,
        "dtype": dtype,
        **call.autocast.as_info(),
        "tf32": options.tf32,
        "compiled": bool(options.compiled),
        "inputs": call.describe(),
        "parameters": sum(tensor.numel() for tensor in parameters),
        "torch": str(torch.__version__),
        "model_fingerprint": model_fingerprint(model),
        "mode_fingerprint": mode_fingerprint(model, call.autocast),
        **transformer_facts(model),
    }
    if batch := find_batch(program, call):
        info["batch"] = batch.facts(training).as_info()
    if arguments := call.plain_values():  # a pipeline makes the call again, to see what each stage needs
        info["arguments"] = arguments
    if program.mask_checks:
        info["mask_answers"] = program.mask_answers()
    if has_grouped_heads_without_flash(program):
        info["grouped_heads_without_flash"] = True
    if program.loss_index:
        info["loss_index"] = program.loss_index
    if assumptions := program.assumptions():
        info["assumes"] = assumptions
        warnings.warn(
            f"the work of {type(model).__name__} depends on its data, so the graph counts "
            f"{' and '.join(assumptions)}. `apply` cannot run its plans. {USE_DISPATCH}",
            stacklevel=3,
        )
    size = batch.size if batch else call.batch_size
    copies = OPTIMIZER_COPIES[optimizer]
    name = name or type(model).__name__
    graph = graph_of(program, batch, copies, name=name, batch_size=size, info=info)
    return generation.added_to(graph) if generation else graph, program
