"""Limits on what a config expands to: the jobs of a sweep, included files and interpolations."""

import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import Container, DictConfig, OmegaConf

from laplacer.errors import LaplacerError
from laplacer.problem.yaml_files import MAX_CHARACTERS

MAX_JOBS = 10_000  # Hydra composes every job's config before it starts the first
MAX_CONFIG_VALUES = 20_000  # far below other files' limit, since Hydra copies each value dozens of times
_MOST_LOADS, _MOST_LOADED_VALUES = 1000, 5 * MAX_CONFIG_VALUES  # Hydra loads each file two or three times
_REFERENCE = re.compile(r"\$\{(?:oc\.(?:select|dict\.\w+):)?\s*(\.*)([\w.\[\]-]+)\s*[},]")

Key = tuple[str, ...]


class LoadCounter:
    """Serves one composition. Files that include others through `defaults` multiply as aliases do."""

    def __init__(self) -> None:
        self._loads = self._values = 0

    def add(self, config_path: str, config: Container) -> None:
        self._loads += 1
        self._values += len(_nodes(OmegaConf.to_container(config, resolve=False), ()))
        if self._loads > _MOST_LOADS or self._values > _MOST_LOADED_VALUES:
            raise LaplacerError(
                f"config {config_path!r}: with all that `defaults` includes, the config is past the limit of "
                f"{_MOST_LOADS // 2} files or {MAX_CONFIG_VALUES:,} values. Include less."
            )


def count_values(override: Override) -> int:
    """How many values it gives its key. A range is counted only until it is past the limit."""
    if isinstance(sweep := override.value(), RangeSweep):  # `sweep_iterator` would list a shuffled one
        return sum(1 for _ in islice(sweep.range(), MAX_JOBS + 1))
    return sum(1 for _ in override.sweep_iterator()) if override.is_discrete_sweep() else 1


def check_sweep(config: DictConfig, loader: ConfigLoader) -> None:
    """Only Hydra's own sweeper runs every combination; others sample from them."""
    if not str(OmegaConf.select(config, "hydra.sweeper._target_")).endswith(".BasicSweeper"):
        return
    in_config = [f"{key}={values}" for key, values in (config.hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create(loader).parse_overrides([*in_config, *config.hydra.overrides.task])
    counts = {override.get_key_element(): count_values(override) for override in overrides}
    if max([math.prod(counts.values()), *counts.values()]) > MAX_JOBS:
        swept = ", ".join(key for key, count in counts.items() if count > 1)
        raise LaplacerError(
            f"the sweep over {swept} is past the limit of {MAX_JOBS:,} jobs. Give fewer values, or split it."
        )


def check_expanded_size(config: DictConfig) -> None:
    """`${key}` repeats a value as an alias does."""
    content = OmegaConf.to_container(config, resolve=False)
    nodes = dict(_nodes(content, ()))
    open_keys = set[Key]()

    @cache
    def size(key: Key) -> tuple[int, int]:
        """Values and characters. Hydra itself reports a reference to nothing, or in a circle."""
        if key not in nodes or key in open_keys:
            return 0, 0
        open_keys.add(key)
        node = nodes[key]
        parts = [size(part) for part in _parts(node, key)]
        open_keys.remove(key)
        values = 1 + sum(count for count, _ in parts)
        characters = (len(node) if isinstance(node, str) else 0) + sum(count for _, count in parts)
        if values > MAX_CONFIG_VALUES or characters > MAX_CHARACTERS:
            raise LaplacerError(
                f"{'.'.join(key) or 'the config'} is past the limit of {MAX_CONFIG_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters, with each ${{key}} expanded. Repeat less."
            )
        return values, characters

    try:
        size(())
    except RecursionError:
        raise LaplacerError("a chain of ${key} references is too long. Name the value directly.") from None


def _children(node: Any) -> Sequence[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _nodes(node: Any, key: Key) -> list[tuple[Key, Any]]:
    below = (_nodes(child, (*key, str(name))) for name, child in _children(node))
    return [(key, node), *(entry for entries in below for entry in entries)]


def _parts(node: Any, key: Key) -> list[Key]:
    """The keys of what a node holds, or refers to. Each leading dot of a reference goes one level up."""
    if not isinstance(node, str):
        return [(*key, str(name)) for name, _ in _children(node)]
    return [
        (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", path))
        for dots, path in _REFERENCE.findall(node)
    ]
