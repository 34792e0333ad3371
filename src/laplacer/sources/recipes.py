"""The models behind the bundled graphs."""

from typing import Any

import torch

from laplacer.errors import import_extra
from laplacer.sources.example import Example
from laplacer.sources.huggingface import from_config
from laplacer.sources.lora import with_lora
from laplacer.sources.nmt import Translator
from laplacer.sources.options import Options

_TIMM = {  # timm's name and the image size
    "resnet50": ("resnet50", 224),
    "vgg16": ("vgg16", 224),
    "inception_v3": ("inception_v3", 299),
    "nasnet": ("nasnetalarge", 331),
    "pnasnet": ("pnasnet5large", 331),
}
_TRANSFORMERS = {  # the defaults of these configs are BERT-base, GPT-2 small and Llama-7B
    "bert": ("BertConfig", "BertForMaskedLM"),
    "gpt2": ("GPT2Config", "GPT2LMHeadModel"),
    "llama7b": ("LlamaConfig", "LlamaForCausalLM"),
}


class _Classifier(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        logits = self.network(images)
        return logits if labels is None else torch.nn.functional.cross_entropy(logits, labels)


def build(name: str, options: Options) -> Example:
    """`options` has the bundled graph's defaults filled in."""
    if name in _TRANSFORMERS:
        config, architecture = _TRANSFORMERS[name]
        transformers = import_extra("transformers", "hf")
        example = from_config(getattr(transformers, config)(architectures=[architecture]), name, options)
        return with_lora(example, options)
    options.refuse_lora()
    training, dtype = bool(options.training), getattr(torch, str(options.dtype))
    batch, length = options.batch_size or 1, options.sequence_length
    timm = import_extra("timm", "timm") if name in _TIMM else None
    args: tuple[Any, ...]
    with torch.device("meta"):
        if timm:
            timm_name, size = _TIMM[name]
            model: torch.nn.Module = _Classifier(timm.create_model(timm_name, num_classes=1000))
            images, labels = (
                torch.zeros(batch, 3, size, size, dtype=dtype),
                torch.zeros(batch, dtype=torch.long),
            )
            args = (images, labels) if training else (images,)
        else:
            model, args = Translator(), (torch.zeros(batch, length or 1, dtype=torch.long),) * 3
    model = model.to(dtype).train(training)
    info = {"sequence_length": length}
    return Example(name, model, args, {}, training, options.optimizer, info).with_options(options)
