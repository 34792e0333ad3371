"""All of Hydra's private names that the command line needs. No other file uses one.

`hydra.main` reads `sys.argv` and prints errors in its own words, `hydra.compose` cannot sweep, and neither
has a hook between composing a config and overriding it. That is why pyproject.toml holds Hydra at 1.3.
"""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from hydra import __version__
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from laplacer.cli.limits import MAX_CONFIG_VALUES, LoadCounter, check_expanded_size, check_sweep
from laplacer.cli.overrides import check_choice, no_such_choice, prepare_for
from laplacer.errors import LaplacerError, private_names_of
from laplacer.problem.yaml_files import read_yaml

PRIMARY = "laplacer"  # the name of the primary config

with private_names_of("hydra-core", __version__, tried="1.3.2 to 1.3.8"):
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_config_search_path
    from hydra._internal.utils import get_args_parser as get_args_parser

    # An override of a method that has gone would never be called, and its checks would be lost.
    attrgetter("_parse_overrides_and_create_caching_repo", "_compose_config_from_defaults_list")(
        ConfigLoaderImpl
    )
    attrgetter("load_config", "group_exists", "get_sources")(ConfigRepository)
    attrgetter("run", "multirun", "hydra_help", "show_cfg", "show_info")(Hydra)


@contextmanager
def initialized(verb: str, folders: Sequence[Path]) -> Iterator[None]:
    """Set up the global Hydra. It looks for configs in `folders`, last first, and then among laplacer's."""
    search_path = create_config_search_path("pkg://laplacer.configs")
    for folder in folders:
        search_path.prepend("command-line", f"file://{folder}")
    GlobalHydra.instance().initialize(Hydra(verb, _Loader(search_path)))
    try:
        yield
    finally:
        GlobalHydra.instance().clear()


def _hydra() -> Hydra:
    return cast(Hydra, GlobalHydra.instance().hydra)


def run_job(task: Callable[[DictConfig], Any], overrides: list[str]) -> Any:
    """What the task returns."""
    return _hydra().run(PRIMARY, task, overrides).return_value


def run_sweep(task: Callable[[DictConfig], Any], overrides: list[str]) -> Any:
    """What the sweeper returns. From Hydra's own, that is batches of `JobReturn`."""
    return _hydra().multirun(PRIMARY, task, overrides)


def show(parser: ArgumentParser, options: Namespace, overrides: list[str]) -> None:
    """Print what --hydra-help, --cfg or --info asks for."""
    if options.hydra_help:
        _hydra().hydra_help(None, parser, options)
    elif options.cfg:
        _hydra().show_cfg(PRIMARY, overrides, options.cfg, options.package, options.resolve)
    else:
        _hydra().show_info(options.info, PRIMARY, overrides)


def config_named(group: str, name: str) -> dict[str, Any]:
    """A file of a config group, from the running command's search path."""
    loader = cast(_Loader, _hydra().config_loader)
    if (found := loader.repository.load_config(f"{group}/{name}")) is None:
        raise LaplacerError(no_such_choice(loader, f"{group}/{name}"))
    return cast(dict[str, Any], OmegaConf.to_container(found.config))


class _Repository(ConfigRepository):
    """Holds the user's YAML files to their limits, before Hydra reads them."""

    def load_config(self, config_path: str) -> Any:
        source = next((source for source in self.get_sources() if source.is_config(config_path)), None)
        if source is None or source.scheme() != "file":
            return super().load_config(config_path)
        path = Path(source.path, config_path.removesuffix(".yaml") + ".yaml")
        if not isinstance(read_yaml(path, MAX_CONFIG_VALUES), dict | None):
            raise LaplacerError(f"{path}: expected `key: value` entries.")
        try:
            return super().load_config(config_path)
        except (ValueError, OmegaConfBaseException) as error:
            reason = str(error).partition("\n")[0]
            raise LaplacerError(f"{path}: Hydra cannot use it: {reason}. Correct that.") from None


class _CountingRepository(CachingConfigRepository):
    def __init__(self, repository: Any) -> None:
        super().__init__(repository)
        self._counter = LoadCounter()

    def load_config(self, config_path: str) -> Any:
        if (loaded := super().load_config(config_path=config_path)) is not None:
            self._counter.add(config_path, loaded.config)
        return loaded


class _Loader(ConfigLoaderImpl):
    """Calls the checks of limits.py and overrides.py between the steps of a composition."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self._overrides: list[Override] = []
        self._swept = False

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        try:
            config = super().load_configuration(config_name, overrides, run_mode, *args, **kwargs)
        except MissingConfigException as error:
            raise LaplacerError(no_such_choice(self, error.missing_cfg_file or "")) from None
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

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        self._overrides, self._swept = [], any(one.is_sweep_override() for one in parsed)
        for override in parsed:
            if repository.group_exists(override.key_or_group):
                check_choice(self, override)
            else:
                self._overrides.append(override)
        return parsed, _CountingRepository(repository)

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        config = super()._compose_config_from_defaults_list(defaults, repo)
        check_expanded_size(config)  # before any `${key}` is resolved
        prepare_for(config, self._overrides, self._swept)
        return config
