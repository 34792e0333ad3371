"""`hf:<model id>`: a Hugging Face model built from its config alone, without weights or remote code."""

import inspect
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from laplacer.errors import LaplacerError, import_extra
from laplacer.problem.files import located
from laplacer.sources.example import Example
from laplacer.sources.huggingface_weights import untie_as_loaded, warn_of_float32_layers
from laplacer.sources.lora import is_of_kind, with_lora
from laplacer.sources.options import AUTO, Options

BATCH_SIZE, SEQUENCE_LENGTH, IMAGE_SIZE = 8, 512, 224
_LONGEST_REASON = 400  # characters. An unknown model's error goes on to list all known ones
_IMAGE_CONFIGS = ("vision_config", "encoder", "encoder_config", "backbone_config")
_WITH_LOSS_PER_TOKEN = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "TOKEN_CLASSIFICATION",
)
_WITH_LOSS_PER_SAMPLE = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION")


def from_hub(model_id: str, options: Options) -> Example:
    """Build the model and an example call. `model_id` may also be a folder that holds a config.json."""
    transformers = import_extra("transformers", "hf")
    try:
        config = transformers.AutoConfig.from_pretrained(model_id, trust_remote_code=False)
        written, _ = transformers.PreTrainedConfig.get_config_dict(model_id)
    except Exception as error:  # the hub's client, JSON and each config class raise their own kinds
        reason = textwrap.shorten(str(error), _LONGEST_REASON)
        raise LaplacerError(
            f"its config did not load: {reason}\nCheck the id, or give a folder with a config.json. "
            "A model that needs remote code is never run: build it yourself and use <module>:<factory>."
        ) from error
    named = _config_dtype(config)
    if options.dtype == AUTO:
        with located("its config"):
            options = replace(options, dtype=named)
    example = from_config(config, model_id, options)
    example.info["config_dtype"] = named
    untie_as_loaded(example.model, written, model_id)
    if quantization := written.get("quantization_config"):
        warnings.warn(
            f"hf:{model_id} is quantized ({quantization.get('quant_method', 'bitsandbytes')}), but the graph "
            f"counts its weights in {options.dtype or 'float32'}, so the plan is for the unquantized model.",
            stacklevel=1,
        )
    example.kwargs |= _from_the_tokenizer(example.model, example.kwargs)
    return with_lora(example, options)


def _config_dtype(config: Any) -> str | None:
    """The dtype that the config names. Read it before the model is built, which overwrites it."""
    named = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    return str(named).removeprefix("torch.") if isinstance(named, str | torch.dtype) else None


def from_config(config: Any, name: str, options: Options) -> Example:
    training = options.training is not False
    dtype = getattr(torch, options.dtype or "float32")
    config.use_cache = config.get_text_config(decoder=True).use_cache = False
    with torch.device("meta"):
        model = _build(config, dtype).train(training)
        if getattr(model, "loss_type", None) is None:
            model.loss_type = "ForCausalLM"  # what transformers falls back on, with a warning
        inputs, length = _inputs(model, options, dtype)
        if training:
            inputs |= _labels(model, inputs)
    info = {"sequence_length": length}
    return Example(name, model, (), inputs, training, options.optimizer, info).with_options(options)


def _build(config: Any, dtype: torch.dtype) -> Any:
    model_class = _model_class(config)
    try:
        model = model_class._from_config(config, dtype=dtype)
    except Exception as error:  # each model checks its config in its own way
        raise LaplacerError(
            f"{model_class.__name__} could not be built from its config: {' '.join(str(error).split())}\n"
            "Correct that, or build the model yourself and use <module>:<factory>."
        ) from error
    if config.architectures and model_class.__name__ not in config.architectures:
        warnings.warn(
            f"transformers has no {config.architectures[0]}, so the graph is that of {model_class.__name__}. "
            "For another head, build the model yourself and use <module>:<factory>.",
            stacklevel=1,
        )
    warn_of_float32_layers(model, dtype)
    return model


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
    named = inspect.signature(model.forward).parameters
    if main in ("input_ids", "pixel_values") and _pairs_text_with_images(model):
        images = torch.zeros(batch, *_image_shape(config), dtype=dtype)
        inputs = {"pixel_values": images, "input_ids": tokens}
    elif main == "input_ids":
        inputs = {main: tokens}
        if "pixel_values" in named:
            warnings.warn(
                f"{type(model).__name__} is traced on text alone: the weights of its image encoder count, "
                "but not its work or activations. To plan for images, use <module>:<factory>.",
                stacklevel=1,
            )
    elif main == "pixel_values":
        inputs = {main: torch.zeros(batch, *_image_shape(config), dtype=dtype)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: torch.zeros(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)}
    else:
        raise LaplacerError(f"no example of its input {main!r} is known. Give one with <module>:<factory>.")
    if "decoder_input_ids" in named:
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


def _pairs_text_with_images(model: Any) -> bool:
    """Whether the model takes text and images side by side, as CLIP does.

    Those that put an image in the place of special tokens do not count: they need real tokens to trace.
    """
    named, config = inspect.signature(model.forward).parameters, model.config
    has_image_tokens = any("image" in key and "token" in key for key in config.to_dict())
    takes_both = {"input_ids", "pixel_values"} <= named.keys()
    return takes_both and hasattr(config, "vision_config") and not has_image_tokens


def _image_configs(config: Any) -> Iterator[Any]:
    """The nested configs, innermost first, since an image encoder is built from its own."""
    for key in _IMAGE_CONFIGS:
        if hasattr(inner := getattr(config, key, None), "to_dict"):
            yield from _image_configs(inner)
    yield config


def _image_shape(config: Any) -> tuple[int, ...]:
    """One sample of `pixel_values`: channels, height and width, after the frames of a video."""

    def setting(*keys: str) -> Any:
        return next(
            filter(None, (getattr(c, key, None) for c in _image_configs(config) for key in keys)), None
        )

    if timm_shape := (setting("pretrained_cfg") or {}).get("input_size"):
        return tuple(timm_shape)
    size = setting("image_size", "img_size") or IMAGE_SIZE
    if isinstance(size, dict):
        size = size.get("height", IMAGE_SIZE), size.get("width", IMAGE_SIZE)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    shape = setting("num_channels", "in_channels", "in_chans") or 3, sides[0], sides[-1]
    return (frames, *shape) if (frames := setting("num_frames")) else shape


def _from_the_tokenizer(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs that come with `input_ids`. A plan takes fewer inputs than traced, but not more."""
    named = inspect.signature(model.forward).parameters
    wanted = ["attention_mask", *["token_type_ids"] * bool(getattr(model.config, "type_vocab_size", 0))]
    return {name: inputs["input_ids"] for name in wanted if name in named and "input_ids" in inputs}


def _labels(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Labels for the heads whose loss is known. Other models are traced with a stand-in loss."""
    *_, last = inputs.values()
    if any(is_of_kind(model, kind) for kind in _WITH_LOSS_PER_TOKEN):
        inputs.pop("decoder_input_ids", None)  # the model makes them from the labels
        return {"labels": torch.zeros_like(last)}
    if any(is_of_kind(model, kind) for kind in _WITH_LOSS_PER_SAMPLE):
        return {"labels": torch.zeros(len(last), dtype=torch.long)}
    return {}
