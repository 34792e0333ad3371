"""Finding a graph by its name, path or address."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph
from laplacer.problem.files import PathLike, as_path, is_json, located, read_json, read_text
from laplacer.problem.graph import graph_from_dict
from laplacer.sources.bundle import bundled_example, bundled_graphs, load_bundled
from laplacer.sources.example import Example
from laplacer.sources.options import Options, adapt, with_kernels
from laplacer.sources.partitioning import is_workload, workload_graph
from laplacer.sources.pipedream import parse_pipedream

_FACTORY = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+)")


def load_graph(
    source: PathLike,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    dtype: str | None = None,
    optimizer: str | None = None,
    training: bool | None = None,
    autocast: str | None = None,
    tf32: bool | None = None,
    compiled: bool | None = None,
    lora_rank: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    new_tokens: int | None = 0,
) -> Graph:
    """A bundled name, a graph file, a PipeDream profile, `hf:<model id>` or `<module>:<factory>`.

    An option left at `None` is the source's own choice. One that it cannot honour is refused.
    `lora_rank` and `lora_targets` give a Hugging Face model peft's adapters, and freeze the rest.
    `new_tokens` is for inference that generates so many tokens after a prompt of `sequence_length`.
    """
    options = Options(
        batch_size,
        sequence_length,
        dtype,
        optimizer,
        training,
        autocast,
        tf32,
        compiled,
        lora_rank,
        lora_targets,
        new_tokens,
    )
    if name := _bundled_name(source):
        with located(name):
            return load_bundled(name, options)
    if _is_model(source):
        example = load_example(source, options)
        with located(source):
            return example.graph()
    path = as_path(source)
    if path.suffix or os.path.lexists(path):
        graph = _read_file(path, options.for_ops())
        with located(path):
            return with_kernels(graph, options)
    raise LaplacerError(
        f"graph {str(source)!r} is no bundled graph and no file. {suggest(path.name, bundled_graphs())} "
        "A model is given as hf:<model id> or <module>:<factory>."
    )


def load_example(source: PathLike, options: Options) -> Example:
    """The model and example inputs behind a graph. A graph file has none, and is refused."""
    with located(source):
        if name := _bundled_name(source):
            return bundled_example(name, options)
        if not _is_model(source):
            raise LaplacerError(
                "this needs a model, which a graph file does not hold. Give hf:<model id>, "
                f"<module>:<factory> or a bundled name. {suggest(str(source), bundled_graphs())}"
            )
        if str(source).casefold().startswith("hf:"):
            from laplacer.sources.huggingface import from_hub

            return from_hub(str(source)[3:].strip(), options)
        from laplacer.sources.factories import from_factory

        module, _, function = str(source).rpartition(":")
        return from_factory(module, function, options)


def _bundled_name(source: PathLike) -> str | None:
    name = source.strip().casefold() if isinstance(source, str) else None
    return name if name in bundled_graphs() else None


def _is_model(source: PathLike) -> bool:
    addressed = isinstance(source, str) and (
        source.casefold().startswith("hf:") or _FACTORY.fullmatch(source)
    )
    return bool(addressed) and not os.path.lexists(source)


def _read_file(path: Path, options: Options) -> Graph:
    if is_json(path):
        data = read_json(path)
        with located(path):
            if isinstance(data, dict) and "model_type" in data and "format" not in data:
                raise LaplacerError(
                    f"this is a Hugging Face config, not a graph. Give its folder, as hf:{path.parent}"
                )
            graph = workload_graph(data, path.stem) if is_workload(data) else graph_from_dict(data)
            return adapt(graph, options)
    if path.suffix.casefold() == ".onnx":
        from laplacer.sources.onnx_model import read_onnx  # it imports networkx, which is slow

        return read_onnx(path, options)
    if path.suffix.casefold() in (".py", ".pt", ".pth", ".pkl", ".bin", ".safetensors"):
        raise LaplacerError(
            f"{path}: this is code or weights, not a graph. Give <file>.py:<factory>, "
            "where the factory returns the model and its example arguments."
        )
    if path.suffix.casefold() in (".yaml", ".yml"):
        raise LaplacerError(
            f"{path}: a graph is never YAML. If this is a cluster file, give it as the cluster."
        )
    text = read_text(path)
    with located(path):
        name = path.resolve().parent.name if path.stem == "graph" else path.stem
        return parse_pipedream(text, name, options)
