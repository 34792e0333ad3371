"""The tensors of a checkpoint, by name. Values are read only when they are asked for."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, as_path, read_json

_INDEX = ".safetensors.index.json"
_OTHER_COPIES = ("model.", "model-", "consolidated")  # variants, stale shards, and Mistral's own format


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]  # may share memory with the checkpoint

    def equals(self, other: "StoredTensor", dtype: torch.dtype) -> bool:
        """Whether both give the same values to a weight of this dtype."""
        if self.shape != other.shape:
            return False
        return torch.equal(self.read().to("cpu", dtype), other.read().to("cpu", dtype))


def from_state_dict(state: Mapping[str, torch.Tensor]) -> dict[str, StoredTensor]:
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise LaplacerError(
                f"{name!r} is a {type(tensor).__name__}, not a tensor. Give the model's state dict itself, "
                "or load it with model.load_state_dict() and leave `weights` out."
            )
    # A meta tensor has no values, so it counts as absent.
    return {
        name: StoredTensor(tuple(t.shape), t.dtype, t.detach) for name, t in state.items() if not t.is_meta
    }


def open_checkpoint(source: PathLike) -> dict[str, StoredTensor]:
    """`source` is a safetensors file, the index of a sharded checkpoint, or a folder."""
    path = as_path(source)
    if not path.is_dir():
        return _open_shards(path) if path.name.endswith(_INDEX) else _open_file(path)
    # As in `from_pretrained`, model.safetensors comes first, and then its index.
    indexes = sorted(path.glob(f"*{_INDEX}"))
    choices = [path / "model.safetensors", path / f"model{_INDEX}", *(indexes if len(indexes) == 1 else ())]
    main = next((open_checkpoint(file) for file in choices if file.is_file()), {})
    stored = dict(main)
    for file in sorted(path.glob("*.safetensors")):
        if file.name.startswith(("._", *(_OTHER_COPIES if main else ()))):  # macOS adds `._` files
            continue
        tensors = _open_file(file)
        if tensors.keys() & main.keys():
            continue
        if twice := tensors.keys() & stored.keys():
            raise LaplacerError(
                f"{path}: two files hold {min(twice)!r}, one of them {file.name}. "
                "Give the file or the index that you mean, or keep one checkpoint in the folder."
            )
        stored |= tensors
    if not stored:
        raise LaplacerError(f"{path}: holds no safetensors weights. Give a file or a folder of them.")
    return stored


def _open_shards(index: Path) -> dict[str, StoredTensor]:
    content = read_json(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise LaplacerError(f"{index}: has no weight_map from tensors to files. Save the checkpoint again.")
    shards = {}
    for file in sorted(set(files.values())):
        if not (shard := as_path(index.parent / file)).is_file():
            raise LaplacerError(f"{index}: its shard {file} is missing. Download or copy that file too.")
        shards[file] = _open_file(shard)
    stored = {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}
    for name, file in files.items():
        if name in shards[file]:  # where two shards hold a name, the index decides
            stored[name] = shards[file][name]
    return stored


def _open_file(file: Path) -> dict[str, StoredTensor]:
    stored = {}
    try:
        with safe_open(file, "pt") as content:
            for name in content.keys():  # noqa: SIM118 (it is no dict)
                part = content.get_slice(name)
                shape = tuple(part.get_shape())
                # The header spells dtypes its own way. An empty slice has torch's, and reads nothing.
                sample = part[:0] if shape and all(shape) else content.get_tensor(name)
                stored[name] = StoredTensor(shape, sample.dtype, partial(_read, file, name))
    except (OSError, SafetensorError) as error:
        raise LaplacerError(
            f"{file}: not a readable safetensors file ({error}). Pickled checkpoints are never loaded: "
            "give a safetensors file, a folder of them, or a state dict."
        ) from None
    return stored


def _read(file: Path, name: str) -> torch.Tensor:
    with safe_open(file, "pt") as content:
        return content.get_tensor(name)
