"""The graphs that ship with laplacer, and their variants for other options."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from laplacer.problem import Graph
from laplacer.problem.graph import read_graph
from laplacer.sources.example import Example
from laplacer.sources.options import Options, facts_of, with_optimizer

FOLDER = Path(__file__).parent / "bundled"
DEFAULTS = {
    "resnet50": Options(32, None, "float32", training=True),
    "vgg16": Options(32, None, "float32", training=True),
    "inception_v3": Options(32, None, "float32", training=True),
    "nasnet": Options(16, None, "float32", training=True),
    "pnasnet": Options(16, None, "float32", training=True),
    "nmt": Options(128, 16, "float32", training=True),
    "bert": Options(16, 128, "float32", training=True),
    "gpt2": Options(8, 512, "float32", training=True),
    "llama7b": Options(8, 1024, "float16", training=False),
}
# timm is awkward to install, so these ship for training and for inference, each at two batch sizes.
# Every size and FLOP count is linear in the batch, which gives all the other batch sizes exactly.
IMAGE_MODELS = ("resnet50", "vgg16", "inception_v3", "nasnet", "pnasnet")


def bundled_graphs() -> list[str]:
    """The names of the graphs that ship with laplacer."""
    return list(DEFAULTS)


def files_of(name: str) -> dict[Path, Options]:
    """Each file that ships for this graph, with the options that it was traced with."""
    default = DEFAULTS[name]
    files = {FOLDER / f"{name}.json.gz": default}
    if name in IMAGE_MODELS:
        doubled = replace(default, batch_size=2 * (default.batch_size or 1))
        files[FOLDER / "variants" / f"{name}-doubled.json.gz"] = doubled
        files[FOLDER / "variants" / f"{name}-inference.json.gz"] = replace(default, training=False)
        files[FOLDER / "variants" / f"{name}-inference-doubled.json.gz"] = replace(doubled, training=False)
    return files


def bundled_example(name: str, options: Options) -> Example:
    from laplacer.sources.recipes import build

    return build(name, _filled(name, options))


def load_bundled(name: str, options: Options) -> Graph:
    """A shipped file where one serves, and else a new trace."""
    wanted = _filled(name, options)
    paths = [
        path
        for path, traced in files_of(name).items()
        if replace(wanted, batch_size=traced.batch_size, optimizer=None) == traced
    ]
    if paths:
        graph = read_graph(paths[0])
        if len(paths) == 2 and wanted.batch_size != graph.batch_size:
            graph = _at_batch_size(graph, read_graph(paths[1]), wanted.batch_size or 1)
        graph = with_optimizer(graph, wanted.optimizer)
        if not wanted.unlike(facts_of(graph)):
            return graph
    return bundled_example(name, options).trace()[0]


def _filled(name: str, options: Options) -> Options:
    if name in IMAGE_MODELS:
        options.refuse_unless(options.given() | {"sequence_length": None}, "it reads images. Leave that out.")
    implied: dict[str, Any] = {"training": True} if options.optimizer else {}
    return replace(DEFAULTS[name], **implied | options.given())


def _at_batch_size(graph: Graph, doubled: Graph, size: int) -> Graph:
    batch = graph.batch_size or 1
    columns = {
        key: getattr(graph, key) + (getattr(doubled, key) - getattr(graph, key)) * (size - batch) / batch
        for key in ("flops", "bytes_moved", "tensor_bytes")
    }
    inputs = {name: {**one, "shape": [size, *one["shape"][1:]]} for name, one in graph.info["inputs"].items()}
    return replace(graph, **columns, batch_size=size, info={**graph.info, "inputs": inputs})
