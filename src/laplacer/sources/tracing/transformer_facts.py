"""What a transformers model says about itself that its ops do not show."""

import re
from typing import Any

import torch

from laplacer.sources.checkpoint_names import is_hugging_face


def transformer_facts(model: torch.nn.Module) -> dict[str, Any]:
    """`tp_plan` and `heads`, for a graph's `info`. The model may be wrapped, as peft wraps it."""
    parts = {path: module for path, module in model.named_modules() if is_hugging_face(module)}
    plan: dict[str, str] = {}
    for path, part in parts.items():  # outer models come first, and their styles hold
        prefix = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
        for pattern, style in _tp_plan(part).items():
            if isinstance(style, str):
                plan.setdefault(f"{prefix}.{pattern}".lstrip("."), style)
    heads = next(filter(None, map(_heads, parts.values())), None)
    return {key: value for key, value in (("tp_plan", plan), ("heads", heads)) if value}


def _tp_plan(part: Any) -> dict[str, Any]:
    of_config = part.config.base_model_tp_plan if part.base_model is part else None
    return {**(of_config or {}), **(getattr(part, "_tp_plan", None) or {})}


def _heads(part: Any) -> list[int] | None:
    """The number of query heads, and that of key and value heads. `None` if the config does not say."""
    try:
        config = part.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", None)
        shared = getattr(config, "num_key_value_heads", None) or heads
    except (RuntimeError, ValueError):  # they differ from layer to layer, or it has several text configs
        return None
    if getattr(config, "new_decoder_architecture", False):  # Falcon's, which overrides `multi_query`
        shared = config.num_kv_heads
    elif getattr(config, "multi_query", False):
        shared = 1
    return [heads, shared] if isinstance(heads, int) and isinstance(shared, int) else None
