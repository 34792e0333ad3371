"""Hydra's config loader, taught the defaults of each `_target_` and the nearest right key.

Hydra has no public hook between composing a config and overriding it, so this file, limits.py,
driver.py and command.py lean on its private classes. That is why pyproject.toml holds Hydra at 1.3.
"""

import warnings
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from laplacer.cli.limits import MAX_CONFIG_VALUES, CountingRepository, check_expanded_size, check_sweep
from laplacer.cli.targets import check_setting, defaults_of
from laplacer.errors import LaplacerError, suggest
from laplacer.problem.yaml_files import read_yaml

_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


class _Repository(ConfigRepository):
    """Holds the user's YAML files to their limits, before Hydra reads them."""

    def load_config(self, config_path: str) -> Any:
        source = self._find_config_source(config_path)
        if source is None or source.scheme() != "file":
            return super().load_config(config_path)
        path = Path(source.path, source._normalize_file_name(config_path))
        if not isinstance(read_yaml(path, MAX_CONFIG_VALUES), dict | None):
            raise LaplacerError(f"{path}: expected `key: value` entries.")
        try:
            return super().load_config(config_path)
        except (ValueError, OmegaConfBaseException) as error:
            reason = str(error).partition("\n")[0]
            raise LaplacerError(f"{path}: Hydra cannot use it: {reason}. Correct that.") from None

    def _find_config_source(self, config_path: str) -> Any:
        return next((source for source in self.sources if source.is_config(config_path)), None)


class Loader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self._overrides: list[Override] = []
        self._swept = False  # then the class is not known yet, and each job checks its own settings

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        try:
            config = super().load_configuration(config_name, overrides, run_mode, *args, **kwargs)
        except MissingConfigException as error:
            raise LaplacerError(self.no_such_choice(error.missing_cfg_file or "")) from None
        except RecursionError:
            raise LaplacerError(
                "a config file includes itself through `defaults`. Drop that entry."
            ) from None
        check_expanded_size(config)
        if run_mode == RunMode.MULTIRUN:
            check_sweep(config, self)
        elif "hydra.mode=RUN" in overrides and OmegaConf.select(config, "hydra.sweeper.params"):
            warnings.warn("hydra.sweeper.params is not used in a single run. Add --multirun.", stacklevel=2)
        return config

    def no_such_choice(self, path: str) -> str:
        group, _, name = path.rpartition("/")
        if group == "hydra/launcher" and name in _LAUNCHER_EXTRAS:
            command = f'pip install ".[{_LAUNCHER_EXTRAS[name]}]"'
            return f"launcher {name!r} is not installed. In your clone of laplacer, run: {command}"
        known = self.get_group_options(group) if group else []
        nearest = f" {suggest(name, known)}" if known else ""
        folder = group if known else path.partition("/")[0] if group else "."
        return (
            f"there is no config {path!r}.{nearest} "
            f"For one of your own, write DIR/{folder}/NAME.yaml and add --config-dir DIR."
        )

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        for one in parsed:
            is_choice = repository.group_exists(one.key_or_group) and not (
                one.is_delete() or one.is_sweep_override()
            )
            if is_choice and isinstance(one.value(), list) and not one.key_or_group.startswith("hydra/"):
                raise LaplacerError(f"{one.input_line}: choose one, or drop the brackets and add --multirun.")
            if is_choice and not isinstance(one.value(), str | list):
                raise LaplacerError(self.no_such_choice(f"{one.key_or_group}/{one.get_value_string()}"))
        self._overrides = [one for one in parsed if not repository.group_exists(one.key_or_group)]
        self._swept = any(one.is_sweep_override() for one in parsed)
        return parsed, CountingRepository(repository)

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        config = super()._compose_config_from_defaults_list(defaults, repo)
        check_expanded_size(config)  # before any `${key}` is resolved
        for override in self._overrides:
            is_target = override.key_or_group.endswith("._target_") and not override.is_hydra_override()
            if is_target and not override.is_sweep_override():
                OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
        _fill_defaults(config, "")
        for override in self._overrides:
            _make_room(config, override, self._swept)
        return config


def config_named(group: str, name: str) -> dict[str, Any]:
    """A file of a config group, from the running command's search path."""
    loader = GlobalHydra.instance().config_loader()
    assert isinstance(loader, Loader)
    if (found := loader.repository.load_config(f"{group}/{name}")) is None:
        raise LaplacerError(loader.no_such_choice(f"{group}/{name}"))
    return cast(dict[str, Any], OmegaConf.to_container(found.config))


def _fill_defaults(node: DictConfig, where: str) -> None:
    if "_target_" in node:
        with open_dict(node):
            for name, value in defaults_of(node._target_, where).items():
                if name not in node.keys():  # noqa: SIM118 (`in node` is false for ???)
                    node[name] = value
        return
    for child, value in node.items_ex(resolve=False):
        if isinstance(value, DictConfig) and child != "hydra":
            _fill_defaults(value, f"{where}.{child!s}".lstrip("."))


def _make_room(config: DictConfig, override: Override, swept: bool) -> None:
    """Refuse a mistyped key. A setting of a `_target_` may be given with or without a `+`."""
    node: Any = config
    parts = override.key_or_group.split(".")
    for depth, part in enumerate(parts):
        if not isinstance(node, DictConfig) or node._is_none() or override.is_delete():
            return
        where, known = ".".join(parts[:depth]), [str(name) for name in node]
        if "_target_" in node and parts[0] != "hydra":
            if not swept:
                check_setting(node._target_, part, where)
            if depth == len(parts) - 1:
                with open_dict(node):
                    node[part] = None if override.is_add() else node.get(part)
            if depth == len(parts) - 1 or part not in known:
                return
        elif part not in known:
            is_open = OmegaConf.get_type(node) is dict
            if is_open and (override.is_add() or override.is_force_add()):
                return
            everywhere = known if depth else _dotted_keys(config)
            raise LaplacerError(
                f"{override.input_line}: there is no key {'.'.join(parts[: depth + 1])!r}. "
                + _nearest(part, everywhere, where)
                + f" To add it, write +{override.input_line}" * is_open
            )
        node = node._get_node(part)


def _dotted_keys(config: DictConfig) -> list[str]:
    nodes = {str(name): value for name, value in config.items_ex(resolve=False) if name != "hydra"}
    nested = [
        f"{name}.{inner!s}" for name, node in nodes.items() if isinstance(node, DictConfig) for inner in node
    ]
    return [*nodes, *(name for name in nested if "._" not in name)]


def _nearest(name: str, known: list[str], where: str) -> str:
    """`seconds` finds `budget.seconds`, too."""
    nested = [one for one in known if one.endswith(f".{name}")]
    if nested:
        return f"Did you mean {nested[0]!r}?"
    prefix = f"{where}." if where else ""
    return suggest(name, known).replace("mean '", f"mean '{prefix}")
