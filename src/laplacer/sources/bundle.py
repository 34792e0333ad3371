"""The graphs that ship with laplacer, and their variants for other options."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import floats
from laplacer.problem.graph import read_graph
from laplacer.problem.op_sizes import NO_BATCH, NO_SIZES
from laplacer.sources.example import Example
from laplacer.sources.options import Options, facts_of, with_kernels, with_optimizer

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
# timm is awkward to install, so these ship for training and for inference.
# It is known where each of their tensors holds the batch, which gives all other batch sizes exactly.
IMAGE_MODELS = ("resnet50", "vgg16", "inception_v3", "nasnet", "pnasnet")


def bundled_graphs() -> list[str]:
    """The names of the graphs that ship with laplacer."""
    return list(DEFAULTS)


def files_of(name: str) -> dict[Path, Options]:
    """Each file that ships for this graph, with the options that it was traced with."""
    default = DEFAULTS[name]
    files = {FOLDER / f"{name}.json.gz": default}
    if name in IMAGE_MODELS:
        files[FOLDER / "variants" / f"{name}-inference.json.gz"] = replace(default, training=False)
    return files


def bundled_example(name: str, options: Options) -> Example:
    from laplacer.sources.recipes import build

    return build(name, _with_defaults(name, options))


def load_bundled(name: str, options: Options) -> Graph:
    """Read the shipped file that matches the options, or else trace the model anew."""
    wanted = _with_defaults(name, options)
    paths = [
        path
        for path, traced in files_of(name).items()
        if replace(wanted.for_ops(), batch_size=traced.batch_size, optimizer=None) == traced
    ]
    if paths:
        graph = read_graph(paths[0])
        if name in IMAGE_MODELS and wanted.batch_size != graph.batch_size:
            graph = _at_batch_size(graph, wanted.batch_size or 1)
        graph = with_optimizer(graph, wanted.optimizer)
        if not wanted.for_ops().unlike(facts_of(graph)):
            return with_kernels(graph, wanted)
    return bundled_example(name, options).graph()


def _with_defaults(name: str, options: Options) -> Options:
    options.refuse_auto_dtype()
    if name in IMAGE_MODELS:
        of_text = dict.fromkeys(("sequence_length", "new_tokens"))
        options.refuse_unless(options.given() | of_text, "it reads images. Leave that out.")
    implied: dict[str, Any] = {"training": True} if options.optimizer else {}
    return replace(DEFAULTS[name], **implied | options.given())


def _at_batch_size(graph: Graph, size: int) -> Graph:
    """Rescale a graph to another batch size. The batch dimension of every tensor must be known."""
    batch = graph.batch_size or 1
    rows = [row.resized(Fraction(batch, size)) or row for row in graph.op_sizes]
    work: dict[str, Any] = {
        key: np.where(
            graph.sizes_of == NO_SIZES, 0, floats([getattr(row, key) for row in rows])[graph.sizes_of]
        )
        for key in ("flops", "bytes_moved")
    }
    inputs = {name: {**one, "shape": [size, *one["shape"][1:]]} for name, one in graph.info["inputs"].items()}
    return replace(
        graph,
        **work,
        op_sizes=tuple(rows),
        tensor_bytes=np.where(
            graph.tensor_batch_dim == NO_BATCH, graph.tensor_bytes, graph.tensor_bytes / batch * size
        ),
        batch_size=size,
        info={**graph.info, "inputs": inputs},
    )
