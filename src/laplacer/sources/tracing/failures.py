"""A failure inside a traced model, as a refusal that names the model's own line."""

import contextlib
import importlib
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from torch.fx.experimental import symbolic_shapes

from laplacer.errors import LaplacerError
from laplacer.sources.tracing.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)

# These print a traceback for each error that they raise.
_NOISY_LOGS = (FakeTensor.__module__, symbolic_shapes.__name__, "torch.fx.experimental.recording")
_NEEDS_A_VALUE = (DataDependentOutputException, symbolic_shapes.GuardOnDataDependentSymNode)
_LIBRARIES = (*torch.__path__, *importlib.__path__, contextlib.__file__, str(Path(__file__).parents[1]))


@contextlib.contextmanager
def explained(model: torch.nn.Module) -> Iterator[None]:
    try:
        with contextlib.ExitStack() as stack:
            for name in _NOISY_LOGS:
                stack.enter_context(patch.object(logging.getLogger(name), "disabled", True))
            yield
    except Exception as error:
        where = f"{type(model).__name__}{own_line(error)}"
        raise LaplacerError(f"cannot trace {where}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if isinstance(error, _NEEDS_A_VALUE):
        return (
            "it needs a tensor's value, as a data-dependent branch, `int()` or `float()` does, and a "
            "plan holds one fixed list of ops. Use torch.where, state what holds with torch._check, or "
            "decide outside the model. Or switch that code off for the trace, place with "
            'granularity="module", and use laplacer.dispatch, which runs the model\'s own code.'
        )
    if isinstance(error, DynamicOutputShapeException):
        return f"the size of {error.func}'s result is data-dependent. Use a mask of fixed size."
    if isinstance(error, LaplacerError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return (
        f"{type(error).__name__}: {first_line}\nCheck that the model runs on these arguments. If it does, "
        "this needs a tensor's values, which a trace does not have: do it outside the model."
    )


def own_line(error: Exception) -> str:
    """The last place on the error's way that is neither torch nor the code that calls the model."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not (path.name.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES))):
            return f" at {frame.filename}, line {frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return ""
