"""transformers' experts sort the tokens by expert, and put them back in order before they return."""

import torch

from laplacer.sources.tracing.program import Op


def mark_routing(model: torch.nn.Module, ops: list[Op]) -> None:
    """Set `Op.routes`. Give the ops as they were recorded, while one of the backward pass has no module.

    No token's result depends on another, though the ops alone cannot show that.
    """
    experts = {
        f"{path}.{below}".strip(".")
        for path, module in model.named_modules()
        if type(module).__module__.startswith("transformers.") and "has_gate" in vars(module)
        for below, _ in module.named_modules()
    }
    for op in ops if experts else ():
        is_gradient = op.backward and not op.module and isinstance(op.follows, Op)
        op.routes = op.follows.routes if is_gradient else op.module in experts  # type: ignore[union-attr]
