"""The folder that a command writes to."""

import os
import tempfile
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from laplacer.errors import LaplacerError
from laplacer.problem.files import as_path, write_atomic

CONFIG_FILE = "config.yaml"


def writable_folder(out: str, *files: str) -> Path:
    """Refuse now what would fail after the work is done. Nothing is created."""
    folder = as_path(out)
    try:
        nearest = next(one for one in (folder, *folder.parents) if one.exists() or one.is_symlink())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise LaplacerError(
            f"out = {out}: cannot be written ({error.strerror}). Choose another folder."
        ) from None
    for name in files:
        if (folder / name).is_dir():
            raise LaplacerError(f"out = {out}: its {name} is a folder. Move that, or choose another folder.")
    return folder


def save_config(config: Any, folder: Path, *paths: str) -> None:
    """Record a run's keys; `--config-dir FOLDER --config-name config` repeats it. `paths` become absolute."""
    content = OmegaConf.structured(config)
    for name in paths:
        if content[name] and os.path.lexists(content[name]):
            content[name] = str(Path(content[name]).resolve())
    write_atomic(folder / CONFIG_FILE, OmegaConf.to_yaml(content))
