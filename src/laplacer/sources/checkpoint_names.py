"""Which of a checkpoint's tensors belongs to which of a model's, as `from_pretrained` decides it."""

import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch


def is_hugging_face(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # loaded if any such model exists
    return library is not None and isinstance(model, library.PreTrainedModel)


def checkpoint_keys(model: torch.nn.Module, names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """The checkpoint's key for each of the model's `names` that it holds."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # a Hugging Face checkpoint may add or omit it
    renamed = _renamed(model, keys) if is_hugging_face(model) else {}
    found: dict[str, str] = {}
    for key in keys:
        spellings = renamed.get(key, key), key
        choices = (name for one in spellings for name in (one, one.removeprefix(prefix), prefix + one))
        name = next(filter(names.__contains__, choices), None)
        if name is not None and (name not in found or name == key):
            found[name] = key
    return found


def _renamed(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Today's names for older ones, such as `LayerNorm.weight` for `LayerNorm.gamma`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamed = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # some rules depend on the keys before
        name, converter = loading.rename_source_key(key, renamings, converters)
        if converter is None:  # a converter also changes the values, so its new name would mislead
            renamed[key] = name
    return renamed


def may_be_missing(model: torch.nn.Module, name: str) -> bool:
    """Whether the model's class says that its checkpoints may lack this tensor."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def unexpected(model: torch.nn.Module, unused: Iterable[str]) -> list[str]:
    """The `unused` keys, without the leftovers that older Hugging Face checkpoints are known to hold."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    if is_hugging_face(model):
        patterns += [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return [key for key in unused if not any(re.search(pattern, key) for pattern in patterns)]
