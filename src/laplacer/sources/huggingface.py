"""`hf:<model id>`: a Hugging Face model built from its config alone, without weights or remote code."""

import inspect
from typing import Any

import torch

from laplacer.errors import LaplacerError, import_extra
from laplacer.sources.example import Example
from laplacer.sources.options import Options

BATCH_SIZE, SEQUENCE_LENGTH = 8, 512
_WITH_LOSS_PER_TOKEN = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "TOKEN_CLASSIFICATION",
)
_WITH_LOSS_PER_SAMPLE = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION")


def from_hub(model_id: str, options: Options) -> Example:
    """`model_id` may also be a folder that holds a config.json."""
    transformers = import_extra("transformers", "hf")
    try:
        config = transformers.AutoConfig.from_pretrained(model_id, trust_remote_code=False)
    except Exception as error:  # the hub's client, JSON and each config class raise their own kinds
        first_line = str(error).strip().partition("\n")[0]
        raise LaplacerError(
            f"its config did not load: {first_line}\nCheck the id, or give a folder with a config.json. "
            "A model that needs remote code is never run: build it yourself and use <module>:<factory>."
        ) from error
    example = from_config(config, model_id, options)
    example.kwargs |= _from_the_tokenizer(example.model, example.kwargs)
    return example


def from_config(config: Any, name: str, options: Options) -> Example:
    training = options.training is not False
    dtype = getattr(torch, options.dtype or "float32")
    config.use_cache = False
    with torch.device("meta"):
        model = _model_class(config)._from_config(config, dtype=dtype).train(training)
        if getattr(model, "loss_type", None) is None:
            model.loss_type = "ForCausalLM"  # what transformers falls back on, with a warning
        inputs, length = _inputs(model, options, dtype)
        if training:
            inputs |= _labels(model, inputs)
    return Example(name, model, (), inputs, training, options.optimizer, {"sequence_length": length})


def _model_class(config: Any) -> Any:
    transformers = import_extra("transformers", "hf")
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    for kind in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""):
        if type(config) in (classes := getattr(transformers, f"MODEL_{kind}MAPPING")):
            return classes[type(config)]
    raise LaplacerError(f"transformers has no model for a {type(config).__name__}. Upgrade transformers.")


def _inputs(model: Any, options: Options, dtype: torch.dtype) -> tuple[dict[str, Any], int | None]:
    config, main, batch = model.config, model.main_input_name, options.batch_size or BATCH_SIZE
    text = config.get_text_config()
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    length = options.sequence_length or min(
        SEQUENCE_LENGTH, limit if limit and limit > 0 else SEQUENCE_LENGTH
    )
    tokens = torch.zeros(batch, length, dtype=torch.long)
    if main == "input_ids":
        inputs = {main: tokens}
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        inputs = {main: torch.zeros(batch, getattr(config, "num_channels", 3), height, width, dtype=dtype)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: torch.zeros(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)}
    else:
        raise LaplacerError(f"no example of its input {main!r} is known. Give one with <module>:<factory>.")
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens
    if not any(tensor is tokens for tensor in inputs.values()):
        if options.sequence_length:
            raise LaplacerError(
                f"cannot honour sequence_length = {length}: it reads no text. Leave that out."
            )
        return inputs, None
    # Rotary positions go on without end; a learned table does not.
    if limit and 0 < limit < length and not getattr(text, "rope_parameters", None):
        raise LaplacerError(f"sequence_length = {length} is past its {limit} positions. Use {limit} or less.")
    return inputs, length


def _from_the_tokenizer(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """What comes with `input_ids`. A plan takes fewer inputs than it was traced with, but not more."""
    named = inspect.signature(model.forward).parameters
    wanted = ["attention_mask", *["token_type_ids"] * bool(getattr(model.config, "type_vocab_size", 0))]
    return {name: inputs["input_ids"] for name in wanted if name in named and "input_ids" in inputs}


def _labels(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Labels for the heads whose loss is known. Other models are traced with a stand-in loss."""
    from transformers.models.auto import modeling_auto

    def is_one_of(kinds: tuple[str, ...]) -> bool:
        tables = [getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in kinds]
        names = [table.get(model.config.model_type, ()) for table in tables]
        return any(type(model).__name__ in ((name,) if isinstance(name, str) else name) for name in names)

    *_, last = inputs.values()
    if is_one_of(_WITH_LOSS_PER_TOKEN):
        inputs.pop("decoder_input_ids", None)  # the model makes them from the labels
        return {"labels": torch.zeros_like(last)}
    if is_one_of(_WITH_LOSS_PER_SAMPLE):
        return {"labels": torch.zeros(len(last), dtype=torch.long)}
    return {}
