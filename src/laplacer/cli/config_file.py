"""config.yaml: a run's keys, from which `--config-dir FOLDER --config-name config` repeats it."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from laplacer.cli.manifest import Manifest
from laplacer.errors import LaplacerError
from laplacer.problem.files import as_path, write_atomic
from laplacer.problem.yaml_files import read_yaml

CONFIG_FILE = "config.yaml"
_FILE_KEYS, _FOLDER_KEYS = ("graph", "cluster"), ("warm_start", "data")


def _keys(config: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.structured(config)))


def recorded_keys(config: Any) -> dict[str, Any]:
    """The config as a dict. Paths of inputs are made absolute, so that they hold in any directory."""
    content = _keys(config)
    for names, exists in ((_FILE_KEYS, os.path.isfile), (_FOLDER_KEYS, os.path.isdir)):
        for name in names:
            if content.get(name) and exists(path := os.path.expanduser(content[name])):  # noqa: PTH111
                content[name] = str(Path(path).resolve())
    return content


def save_config(config: Any, folder: Path) -> None:
    write_atomic(folder / CONFIG_FILE, OmegaConf.to_yaml(recorded_keys(config)))


def config_as_input(config: Any) -> list[str]:
    """`CONFIG_FILE`, if the user wrote or edited the one in `out` and it describes this very run."""
    path = as_path(config.out) / CONFIG_FILE
    if not path.is_file() or Manifest.of(path.parent).owns(path):
        return []
    try:
        stored = read_yaml(path)
    except LaplacerError:
        return []
    return [CONFIG_FILE] if _agrees(stored, _keys(config)) and fields(config)[0].name in stored else []


def _agrees(stored: Any, actual: Any) -> bool:
    """Whether each key of the file has its value in this run. Keys that it leaves out are not compared."""
    if isinstance(stored, dict) and isinstance(actual, dict):
        return all(name in actual and _agrees(value, actual[name]) for name, value in stored.items())
    return bool(stored == actual)
