"""Where a model built from its config differs from what `from_pretrained` gives: ties and dtypes."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.problem.units import format_bytes
from laplacer.sources.checkpoint_names import checkpoint_keys, is_hugging_face
from laplacer.sources.checkpoints import StoredTensor, open_checkpoint
from laplacer.sources.tracing.calls import state_names


def untie_as_loaded(model: Any, written: dict[str, Any], model_id: str) -> None:
    """Untie the weights that differ in the checkpoint, as `from_pretrained` does whatever the config says.

    A folder's own checkpoint tells which those are. Without one, config.json as `written` does.
    """
    try:
        stored = open_checkpoint(model_id)
    except LaplacerError:  # a model id, a config alone, or a clone without its large files
        stored = {}
    for name in list(_stored_apart(model, stored) if stored else _separate_heads(model, written)):
        module, _, attribute = name.rpartition(".")
        tied = model.get_parameter(name)
        own = torch.nn.Parameter(torch.empty_like(tied), tied.requires_grad)
        setattr(model.get_submodule(module), attribute, own)


def _stored_apart(model: Any, stored: dict[str, StoredTensor]) -> Iterator[str]:
    keys = checkpoint_keys(model, model.state_dict(), stored)
    for tensor, names in state_names(model).items():
        held = [name for name in names if name in keys and isinstance(tensor, torch.nn.Parameter)]
        for name in held[1:]:
            if not stored[keys[held[0]]].equals(stored[keys[name]], tensor.dtype):
                yield name


def _separate_heads(model: Any, written: dict[str, Any]) -> Iterator[str]:
    untied, names = set(_untied_model_types(model.config, written)), state_names(model)
    parts = [part for part in model.modules() if is_hugging_face(part) and part.config.model_type in untied]
    heads = [part.get_output_embeddings() for part in parts]
    for name, module in model.named_modules():
        if module in heads and len(names.get(getattr(module, "weight", None), ())) > 1:  # type: ignore[arg-type]
            yield f"{name}.weight"


def _untied_model_types(config: Any, written: dict[str, Any]) -> Iterator[str]:
    """The model types in this config whose heads are stored apart from their embeddings.

    The configs of T5 and its kin overwrite `tie_word_embeddings` with true.

    Once saved again, `scale_decoder_outputs` is all that is left of the original value.
    """
    inner = [key for key in config.sub_configs if isinstance(written.get(key), dict)]
    for key in inner:
        if hasattr(part := getattr(config, key, None), "sub_configs"):
            yield from _untied_model_types(part, written[key])
    if not inner and False in (written.get("tie_word_embeddings"), written.get("scale_decoder_outputs")):
        yield config.model_type


def warn_of_float32_layers(model: Any, dtype: torch.dtype) -> None:
    """Some classes name layers that `from_pretrained` keeps in float32, such as T5's `wo`.

    Building from the config and casting do not, and one graph cannot serve both kinds of model.
    """
    patterns = list(model._keep_in_fp32_modules_strict or ()) if dtype.itemsize == 2 else []
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    kept = {
        name: tensor.nbytes
        for name, tensor in model.state_dict().items()
        if tensor.dtype == dtype and any(re.search(one.replace("*", ".*"), name) for one in patterns)
    }
    if kept:
        warnings.warn(
            f"the graph of {type(model).__name__} has all weights in {dtype}, but `from_pretrained` keeps "
            f"{len(kept)} in float32, such as {next(iter(kept))}, which takes "
            f"{format_bytes(sum(kept.values()))} more. Cast the loaded model with `model.to({dtype})`. "
            "To keep those layers, trace the loaded model with laplacer.trace or <module>:<factory>.",
            stacklevel=1,
        )
