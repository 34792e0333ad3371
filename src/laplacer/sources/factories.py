"""`<module>:<factory>`: the user's own function, which returns a model and its example arguments."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from laplacer.errors import LaplacerError, suggest
from laplacer.sources.example import Example
from laplacer.sources.options import Options
from laplacer.sources.tracing.autocast import Autocast
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.failures import own_line

_RETURNS = "Return (model, args) or (model, args, kwargs)."


def from_factory(module_name: str, function_name: str, options: Options) -> Example:
    """Call the user's function, and pass it the options that it has parameters for.

    If it has none for the batch size or the dtype, those are applied to what it returns.
    """
    options.refuse_auto_dtype()
    file = Path(module_name).expanduser().resolve() if module_name.endswith(".py") else None
    training = options.training is not False
    with _importable(file.parent if file else Path.cwd()), _users_code():
        # A file is run, not imported: another module may go by its name.
        names = (
            runpy.run_path(str(file), run_name=file.stem)
            if file
            else vars(importlib.import_module(module_name))
        )
        functions = [name for name, item in names.items() if callable(item)]
        if function_name not in functions:
            raise LaplacerError(f"it has no function {function_name!r}. {suggest(function_name, functions)}")
        factory = names[function_name]
        accepted = inspect.signature(factory).parameters
        offered = options.given() | {"training": training}
        offered |= {"dtype": getattr(torch, options.dtype)} if options.dtype else {}
        passed = {key: value for key, value in offered.items() if key in accepted}
        if (offered.keys() - passed.keys()) & {"lora_rank", "lora_targets"}:
            options.refuse_lora()
        if "sequence_length" in offered.keys() - passed.keys():
            raise LaplacerError(
                f"cannot honour sequence_length = {options.sequence_length}: only {function_name} knows "
                "which dimension that is. Give it a `sequence_length` parameter."
            )
        model, call = _unpack(factory(**passed))
    if options.dtype and "dtype" not in passed:
        model, tensors = model.to(offered["dtype"]), call.tensors.items()
        call = call.with_tensors({k: t.to(offered["dtype"]) for k, t in tensors if t.is_floating_point()})
    if not training:
        model.eval()
    if options.batch_size and "batch_size" not in passed:
        call = replace(call, autocast=Autocast.for_trace(options.autocast))
        call = _with_batch_size(model, call, options.batch_size)
    info = {"sequence_length": options.sequence_length}
    example = Example(function_name, model, *call.arguments(), training, options.optimizer, info)
    return example.with_options(options)


def _unpack(result: Any) -> tuple[torch.nn.Module, Call]:
    if not (isinstance(result, tuple | list) and len(result) in (2, 3)):
        raise LaplacerError(f"it returned a {type(result).__name__}. {_RETURNS}")
    model, args = result[:2]
    kwargs: Any = result[2] if len(result) == 3 else None
    if not isinstance(model, torch.nn.Module):
        raise LaplacerError(f"it returned a {type(model).__name__} in place of a torch.nn.Module. {_RETURNS}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise LaplacerError(f"it returned a {type(kwargs).__name__} in place of a dict of kwargs. {_RETURNS}")
    if isinstance(args, Mapping) and kwargs is None:
        parameters = inspect.signature(model.forward).parameters
        if args.keys() <= parameters.keys() or any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
            args, kwargs = (), args
    return model, Call.of(model, args, kwargs)


def _with_batch_size(model: torch.nn.Module, call: Call, size: int) -> Call:
    """Resize the inputs to this batch size.

    A trace shows which dimensions hold the batch. Where it cannot, the first dimension of each input that
    starts with the batch size is taken.
    """
    if call.batch_size is None:
        raise LaplacerError(f"cannot honour batch_size = {size}: no argument has a batch. Leave that out.")
    batch = find_batch(capture(model, call, training=False), call)
    dims = dict.fromkeys(call.batched, 0)
    if batch and batch.size > 1:
        dims = {name: axis.dim for name, axis in batch.axes.items()}
    old, resized = batch.size if batch and batch.size > 1 else call.batch_size, {}
    for name, dim in dims.items():
        shape = list(call.tensors[name].shape)
        shape[dim] = shape[dim] // old * size
        resized[name] = call.tensors[name].new_empty(shape, device="meta")
    return call.with_tensors(resized)


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except LaplacerError:
        raise
    except ModuleNotFoundError as error:
        raise LaplacerError(f"{error}. Install it, or run from the folder that holds it.") from error
    except Exception as error:
        raise LaplacerError(f"it failed{own_line(error)}: {type(error).__name__}: {error}") from error
