"""`lora_rank` and `lora_targets`: a Hugging Face model with the adapters that peft gives it."""

from dataclasses import replace
from typing import Any

import torch

from laplacer.errors import LaplacerError, import_extra, suggest
from laplacer.sources.example import Example
from laplacer.sources.options import Options

_ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the output layer
# peft's `task_type`, by the kind of model. With the last three, peft trains the head too.
_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM": "SEQ_2_SEQ_LM",
    "SEQUENCE_CLASSIFICATION": "SEQ_CLS",
    "TOKEN_CLASSIFICATION": "TOKEN_CLS",
    "QUESTION_ANSWERING": "QUESTION_ANS",
}


def with_lora(example: Example, options: Options) -> Example:
    if not options.lora_rank:
        return example
    model: Any = example.model
    peft, targets = import_extra("peft", "hf"), options.lora_targets
    layers = _layer_names(model)
    # Left to find these itself, peft 0.22 loses them on a model with experts.
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
    settings = peft.LoraConfig(
        r=options.lora_rank,
        target_modules=_ALL_LINEAR if targets == [_ALL_LINEAR] else targets or usual,
        task_type=next((task for kind, task in _TASKS.items() if is_of_kind(model, kind)), None),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),  # GPT-2's
    )
    if targets != [_ALL_LINEAR]:
        _check_targets(model, targets or [], layers)
    try:
        with torch.device("meta"):
            adapted = peft.get_peft_model(model, settings).train(example.training)
    except (ValueError, TypeError) as error:
        raise LaplacerError(
            f"peft could not add adapters: {str(error).strip().partition(chr(10))[0]}\n"
            f"Give lora_targets = {_ALL_LINEAR}, or some of: {', '.join(layers)}."
        ) from error
    info = {**example.info, "lora_rank": options.lora_rank, "lora_targets": targets}
    return replace(example, model=adapted, info=info)


def is_of_kind(model: Any, kind: str) -> bool:
    """Whether it is the class that transformers' `AutoModelFor...` of this kind gives."""
    from transformers.models.auto import modeling_auto

    names = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").get(model.config.model_type, ())
    return type(model).__name__ in ((names,) if isinstance(names, str) else names)


def _layer_names(model: torch.nn.Module) -> list[str]:
    """The last part of the name of each module that has a matrix of weights."""
    weights = (name for name, weight in model.named_parameters() if weight.dim() > 1)
    return list(dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in weights))


def _check_targets(model: torch.nn.Module, targets: list[str], layers: list[str]) -> None:
    """Refuse a mistyped target. peft would pass over it, as long as another one matches."""
    names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    # A checkpoint's separate matrices may be one weight of the model, as with experts. peft knows which.
    has_stacked_weights = any(weight.dim() == 3 for weight in model.parameters())
    stacked = {"gate_proj", "up_proj", "w1", "w2", "w3"} if has_stacked_weights else set()
    for target in targets:
        if target not in stacked and not any(name.endswith(f".{target}") for name in names):
            raise LaplacerError(
                f"lora_targets: {type(model).__name__} has no layer {target!r}. {suggest(target, layers)}"
            )
