"""The folder that a command writes to."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from laplacer.errors import LaplacerError
from laplacer.problem.files import as_path, cannot_write, read_text, write_atomic

CONFIG_FILE = "config.yaml"
_FILE_KEYS, _FOLDER_KEYS = ("graph", "cluster"), ("warm_start", "data")


def writable_folder(out: str, *files: str) -> Path:
    """Refuse now what would fail after the work is done. Nothing is created."""
    folder = as_path(out)
    try:
        nearest = next(one for one in (folder, *folder.parents) if one.exists() or one.is_symlink())
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(b"a full disk still takes an empty file")
    except OSError as error:
        raise cannot_write(f"out = {out}", error) from None
    for path in (folder / name for name in files):
        if path.is_dir() or (path.name == CONFIG_FILE and path.exists() and not _is_ours(path)):
            raise LaplacerError(
                f"out = {out}: laplacer did not write its {path.name}. Move that, or choose another folder."
            )
    return folder


def _is_ours(config_file: Path) -> bool:
    return bool(re.search(r"^out: ", read_text(config_file), re.MULTILINE))


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Make the folder, and wait until no other command on this machine is writing to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = None if sys.platform == "win32" else os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise cannot_write(f"out = {folder}", error) from None
    if descriptor is None:
        yield
        return
    import fcntl

    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"Waiting for another run that writes to {folder}.", file=sys.stderr)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def save_config(config: Any, folder: Path) -> None:
    """Record a run's keys, with absolute paths; `--config-dir FOLDER --config-name config` repeats it."""
    content = OmegaConf.structured(config)
    for names, exists in ((_FILE_KEYS, os.path.isfile), (_FOLDER_KEYS, os.path.isdir)):
        for name in names:
            if (path := getattr(config, name, None)) and exists(path):
                content[name] = str(Path(path).resolve())
    write_atomic(folder / CONFIG_FILE, OmegaConf.to_yaml(content))
