"""Saving and resuming with `torch.distributed.checkpoint`, in safetensors and JSON: no pickle is read.

A folder's `checkpoint.json` names the subfolder that holds its tensors. That file is replaced in one step,
after all ranks have written, so a kill at any moment leaves a whole checkpoint.
"""

import json
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, Field
from safetensors import SafetensorError

from laplacer.errors import LaplacerError
from laplacer.problem.files import (
    PathLike,
    as_path,
    check_version,
    located,
    read_json,
    validate,
    write_atomic,
)
from laplacer.runtime.engines import optimizer_state
from laplacer.runtime.engines.engine import Engine

INDEX, _FORMAT, _VERSION = "checkpoint.json", "laplacer-checkpoint", 1
_TENSORS = r"^tensors-[0-9a-f]{12}$"


class _Index(BaseModel):
    tensors: str = Field(pattern=_TENSORS)
    files: dict[str, int]  # with their sizes
    optimizer: str | None
    groups: list[dict[str, Any]]
    extra: dict[str, Any]


def whole_state(engine: Engine, is_kept: bool) -> dict[str, torch.Tensor]:
    """Gather the whole state dict. All ranks must call it, and it is empty where `is_kept` is false."""
    saved, whole = engine.twin.model.state_dict(), dict[str, torch.Tensor]()
    with engine.mesh.watching("while gathering the weights"):
        for entry, tensor in engine.state.gathered():
            if is_kept:
                whole |= dict.fromkeys(entry.names, tensor.to("cpu", copy=True))
    return {name: whole.get(name, other) for name, other in saved.items()} if is_kept else {}


def _model_tensors(engine: Engine) -> dict[str, torch.Tensor]:
    saved, state = engine.twin.model.state_dict(), engine.state
    return {
        name: state[name].detach()
        for name, entry in state.held.items()
        if entry.is_parameter or name in saved
    }


def save(
    engine: Engine, folder: PathLike, optimizer: torch.optim.Optimizer | None, extra: Mapping[str, Any]
) -> None:
    mesh, state, folder = engine.mesh, engine.state, as_path(folder)
    tensors = _model_tensors(engine) | (optimizer_state.tensors_of(optimizer, state) if optimizer else {})
    own = {
        key: t
        for key, t in tensors.items()
        if state.entries[key.partition(":")[0]].holders[0] == mesh.pipeline_rank
    }
    index = {
        "format": _FORMAT,
        "version": _VERSION,
        "tensors": f"tensors-{int(mesh.gather([uuid.uuid4().int % 16**12]).flat[0]):012x}",
        "optimizer": optimizer and type(optimizer).__name__,
        "groups": optimizer_state.groups_of(optimizer, state) if optimizer else [],
        "extra": dict(extra),
    }
    try:
        json.dumps(index)
    except (TypeError, ValueError) as error:
        raise LaplacerError(
            f"`extra` and the optimizer's settings must be values for JSON: {error}."
        ) from None
    target = folder / str(index["tensors"])
    with _explained(engine, f"{folder}: the checkpoint could not be written, and the earlier one stays"):
        writer = dcp.HuggingFaceStorageWriter(str(target), save_distributed=True)
        dcp.save(own, storage_writer=writer, **_group(engine))
    written = {file.name: file.stat().st_size for file in target.iterdir()}
    counts = mesh.gather([len(written)])
    if counts.min() != counts.max() or mesh.gather([_lacks_pieces(engine, target)]).any():
        raise LaplacerError(
            f"{folder}: the ranks do not see each other's files. Save to a shared file system."
        )
    with together(engine, f"write {folder / INDEX}"):
        if mesh.rank == 0:
            write_atomic(folder / INDEX, json.dumps(index | {"files": written}, indent=1))
            for other in folder.iterdir():
                if other != target and re.match(_TENSORS, other.name):
                    shutil.rmtree(other, ignore_errors=True)


def _lacks_pieces(engine: Engine, target: Path) -> bool:
    if engine.mesh.rank:
        return False
    stored: Any = dcp.HuggingFaceStorageReader(str(target)).read_metadata().state_dict_metadata
    weights = {name: entry for name, entry in engine.state.entries.items() if entry.is_parameter}
    return any(
        name not in stored or sum(piece.sizes.numel() for piece in stored[name].chunks) != entry.shape.numel()
        for name, entry in weights.items()
    )


def load(engine: Engine, folder: PathLike, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    folder, state = as_path(folder), engine.state
    if not (folder / INDEX).is_file():
        raise LaplacerError(f"{folder}: holds no {INDEX}. Give a folder that `save_checkpoint` wrote.")
    content = read_json(folder / INDEX)
    with located(folder / INDEX):
        index = validate(_Index, check_version(content, _FORMAT, _VERSION))
    source = folder / index.tensors
    for name, size in index.files.items():
        if not (source / name).is_file() or (source / name).stat().st_size != size:
            raise LaplacerError(f"{source / name}: is missing or cut short. Copy the whole checkpoint again.")
    reader = dcp.HuggingFaceStorageReader(str(source))
    with _explained(engine, f"{source}: is no readable checkpoint"):
        stored: Any = reader.read_metadata().state_dict_metadata
    saved = engine.twin.model.state_dict()
    wanted = {
        name: entry.shape for name, entry in state.entries.items() if entry.is_parameter or name in saved
    }
    found = {key: each.size for key, each in stored.items() if ":" not in key}
    if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        raise LaplacerError(
            f"{folder}: is of another model, which differs in {differing[0]!r}. Give this one's."
        )
    tensors = _model_tensors(engine)
    if optimizer:
        with located(folder):
            optimizer_state.check_same(optimizer, state, index.optimizer, index.groups)
        tensors |= optimizer_state.empty_tensors(stored, state)
    with _explained(engine, f"{source}: could not be read"):
        dcp.load(tensors, storage_reader=reader, **_group(engine))
    if optimizer:
        optimizer_state.restore(optimizer, state, tensors, index.groups)
    return index.extra


def _group(engine: Engine) -> dict[str, Any]:
    return {"process_group": engine.mesh.world.group} if engine.mesh.world else {"no_dist": True}


@contextmanager
def _explained(engine: Engine, failure: str) -> Iterator[None]:
    try:
        with engine.mesh.watching("over a checkpoint"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):  # such as Ctrl-C
            raise cause from None
        raise LaplacerError(f"{failure} ({cause}).") from error
    except (OSError, SafetensorError) as error:
        raise LaplacerError(f"{failure} ({error}).") from error


@contextmanager
def together(engine: Engine, work: str) -> Iterator[None]:
    """All ranks wait for work that one of them does, and fail with it."""
    try:
        yield
    except Exception:
        engine.mesh.gather([True])
        raise
    if engine.mesh.gather([False]).any():
        raise LaplacerError(f"the first rank could not {work}. See its log.")
