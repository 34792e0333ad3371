"""Published times of whole steps, each with what is needed to rebuild and trace its model."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from laplacer.fidelity.data_files import (
    TEST,
    TRAIN,
    VALIDATION,
    Row,
    flag,
    is_training,
    one_of,
    positive,
    read_cases,
    split_of,
)
from laplacer.problem.files import read_json
from laplacer.problem.hardware import PCIE_BANDWIDTH

TRANSFORMERS, AUTOCAST_IMAGES, SMALL_IMAGES = (
    "transformers",
    "image models, autocast",
    "image models, batch 12",
)
_DTYPES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# There are too few transformers to split them at random. Any other one is in the test split.
_SPLITS = {"bert_large": TRAIN, "bert-base-uncased": TRAIN, "gpt2_large": VALIDATION}
_HUB_MODELS = {  # each one's library, head and config
    "bert-base-uncased": ("transformers", "AutoModelForMaskedLM", {"model_type": "bert"}),
    "pythia-410m-deduped": ("pythia", "", {"layers": 24, "width": 1024, "heads": 16, "vocabulary": 50304}),
}


class Workload(NamedTuple):
    """All that decides a trace."""

    library: str  # or for a model that is written out here, "torch" (the ladder's) or "pythia"
    model: str
    training: bool
    batch: int
    length: int  # tokens, or pixels along an image's side
    dtype: str = "float32"
    autocast: str | None = None
    channels_last: bool = False
    attention: str = "sdpa"
    config: str = "{}"  # JSON
    head: str = ""  # a class of transformers
    has_labels: bool = False


class Step(NamedTuple):
    """One measured step. The fields with defaults say what else its time includes."""

    source: str
    family: str
    split: str
    gpu: str
    workload: Workload
    seconds: float
    tf32: bool | None = None
    compiled: bool = False
    optimizer: str | None = None
    upload_seconds: float = 0.0  # to copy the batch from the host
    evaluations: float = 0.0  # forward passes without gradients, on average
    has_eager_loss: bool = False  # though the model is compiled
    other_seconds: float = 0.0  # for the evaluations and the eager loss. `traced_steps` fills it in
    peak_bytes: float | None = None  # in the loop of `loop_memory`
    outputs: tuple[str, ...] = ()  # the ops whose results that loop holds, which `traced_steps` finds
    parameters: float | None = None  # as published, to notice a model that has changed since


def read_steps(folder: Path) -> list[Step]:
    configs = folder / "neusight_model_configs.json"
    readers: dict[str, Any] = {
        "neusight_models": partial(_neusight, read_json(configs) if configs.exists() else {}),
        "hf_train_memory": _hugging_face,
        "gpt2_a100_ladder": _ladder,
        "timm_eager": _timm,
        "torchvision_b12": _torchvision,
    }
    return [step for name, reader in readers.items() for step in read_cases(folder / f"{name}.csv", reader)]


def _image_split(model: str) -> str:
    """All sizes of an architecture fall together: `resnet18` with `resnet152`."""
    return split_of(re.split(r"[\d_]", re.sub("^(tf|legacy|dm|gluon|tv|wide)_", "", model))[0])


def _neusight(configs: dict[str, Any], row: Row) -> Iterator[Step]:
    name, training = row["model"], is_training(row)
    head = "AutoModelForCausalLM"
    if configs[name]["model_type"] == "bert":
        head = "AutoModelForPreTraining" if training else "AutoModelForSequenceClassification"
    sizes, config = (int(row["batch"]), int(row["seq_len"])), json.dumps(configs[name])
    workload = Workload(
        "transformers",
        name,
        training,
        *sizes,
        attention="eager",
        config=config,
        head=head,
        has_labels=training,
    )
    seconds, compiled = (
        positive(row["total_ms"]) / 1e3,
        one_of(row, "execution", "eager", "compiled") == "compiled",
    )
    split = _SPLITS.get(name, TEST)
    yield Step("neusight_models", TRANSFORMERS, split, row["gpu"], workload, seconds, False, compiled)


def _hugging_face(row: Row) -> Iterator[Step]:
    if one_of(row, "status", "ok", "oom") != "ok":
        return
    name, sizes = row["model"], (int(row["batch"]), int(row["seq_len"]))
    library, head, config = _HUB_MODELS[name]
    workload = Workload(
        library,
        name,
        True,
        *sizes,
        _DTYPES[row["dtype"]],
        attention=one_of(row, "attention", "eager", "sdpa"),
    )
    workload = workload._replace(config=json.dumps(config), head=head)
    gpu = row["gpu"].replace("RTX3080Ti-16GB", "RTX3080Ti-Laptop")  # only that one has 16 GB
    seconds, peak = positive(row["time_s"]), positive(row["peak_mem_mb"]) * 1e6
    split = _SPLITS.get(name, TEST)
    yield Step("hf_train_memory", TRANSFORMERS, split, gpu, workload, seconds, tf32=True, peak_bytes=peak)


def _ladder(row: Row) -> Iterator[Step]:
    batch, length = int(row["batch"]), int(row["seq_len"])
    config = json.dumps({"vocabulary": int(row["vocab"]), "is_native": flag(row, "native_norm_gelu")})
    workload = Workload("torch", row["model"], True, batch, length, _DTYPES[row["dtype"]], config=config)
    # The source's timer runs on while it evaluates two batches. Its first script, at a batch of 8, does so
    # every 15 steps, and its last one every 10.
    evaluations = 2 / (15 if batch == 8 else 10)
    yield Step(
        "gpt2_a100_ladder",
        TRANSFORMERS,
        TEST,
        row["gpu"],
        workload._replace(attention=one_of(row, "attention", "eager", "sdpa"), has_labels=True),
        batch * length / positive(row["tokens_per_s"]),
        tf32=row["dtype"] != "fp32",
        compiled=flag(row, "compiled"),
        optimizer="fused_adamw" if flag(row, "fused_adamw") else "adamw",
        evaluations=evaluations,
        has_eager_loss=True,
    )


def _timm(row: Row) -> Iterator[Step]:
    name, training = row["model"], is_training(row)
    workload = Workload("timm", name, training, int(row["batch"]), int(row["image_px"]), autocast="float16")
    attention = "eager" if row["torch"].startswith("1.") else "sdpa"
    yield Step(
        "timm_eager",
        AUTOCAST_IMAGES,
        _image_split(name),
        row["gpu"],
        workload._replace(channels_last=one_of(row, "layout", "nchw", "nhwc") == "nhwc", attention=attention),
        positive(row["step_ms"]) / 1e3,
        optimizer="momentum" if training else None,
        parameters=positive(row["params_millions"]) * 1e6,
    )


def _torchvision(row: Row) -> Iterator[Step]:
    name, batch, pixels = row["model"], int(row["batch"]), int(row["image_px"])
    workload = Workload("torchvision", name, is_training(row), batch, pixels, _DTYPES[row["dtype"]])
    seconds, uploaded = positive(row["median_ms"]) / 1e3, batch * 3 * pixels**2 * int(row["dtype"][2:]) / 8
    # PyTorch had TF32 on for products too, until version 1.12.
    split = _image_split(name)
    yield Step(
        "torchvision_b12",
        SMALL_IMAGES,
        split,
        row["gpu"],
        workload,
        seconds,
        True,
        upload_seconds=uploaded / PCIE_BANDWIDTH[3],
    )
