"""Finding the hidden state among a block's arguments and results, and the loss among a model's outputs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from laplacer.sources.tracing.trees import flatten


def float_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[int | str, torch.Tensor]:
    """The floating-point tensors among the arguments, by their place or their keyword."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    return {key: item for key, item in given.items() if _is_hidden(item)}


def hidden_in(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], key: int | str | None = None
) -> torch.Tensor | None:
    """The hidden state among the arguments: the floating-point tensor under `key`, or else the first."""
    found = float_tensors(args, kwargs)
    return found[key] if key in found else next(iter(found.values()), None)


def with_hidden(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], new: torch.Tensor, key: int | str | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with `new` in place of the hidden state."""
    old = hidden_in(args, kwargs, key)
    return tuple(new if a is old else a for a in args), {k: new if a is old else a for k, a in kwargs.items()}


def hidden_of(result: Any) -> torch.Tensor | None:
    """The hidden state in a block's result: its first floating-point tensor."""
    return next((leaf for _, leaf in flatten(result)[0] if _is_hidden(leaf)), None)


def result_with(result: Any, new: torch.Tensor) -> Any:
    """A block's result, with `new` in place of the hidden state."""
    (leaves, structure), old = flatten(result), hidden_of(result)
    return structure.fill(new if leaf is old else leaf for _, leaf in leaves)


def _is_hidden(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def loss_in(output: Any, index: int) -> Any:
    """The entry called `loss`, or else the one at which the plan's trace found it. `None` without one."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    leaves = flatten(output if named is None else named)[0]
    return leaves[index][1] if index < len(leaves) else None


def wrap_forward(module: torch.nn.Module, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the present `forward` and its arguments. The module's hooks stay outside it."""
    vars(module)["forward"] = partial(wrapper, module.forward)
