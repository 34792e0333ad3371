"""Checking a command's overrides: the defaults of each `_target_`, and the nearest right key or choice."""

from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from laplacer.cli.targets import check_setting, defaults_of
from laplacer.errors import LaplacerError, suggest

_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


def check_choice(loader: ConfigLoader, override: Override) -> None:
    """For an override of a config group, such as `placer=heft`."""
    if override.is_delete() or override.is_sweep_override():
        return
    if isinstance(override.value(), list) and not override.key_or_group.startswith("hydra/"):
        raise LaplacerError(f"{override.input_line}: choose one, or drop the brackets and add --multirun.")
    if not isinstance(override.value(), str | list):
        raise LaplacerError(no_such_choice(loader, f"{override.key_or_group}/{override.get_value_string()}"))


def no_such_choice(loader: ConfigLoader, path: str) -> str:
    group, _, name = path.rpartition("/")
    if group == "hydra/launcher" and name in _LAUNCHER_EXTRAS:
        command = f'pip install ".[{_LAUNCHER_EXTRAS[name]}]"'
        return f"launcher {name!r} is not installed. In your clone of laplacer, run: {command}"
    known = loader.get_group_options(group) if group else []
    nearest = f" {suggest(name, known)}" if known else ""
    folder = group if known else path.partition("/")[0] if group else "."
    return (
        f"there is no config {path!r}.{nearest} "
        f"For one of your own, write DIR/{folder}/NAME.yaml and add --config-dir DIR."
    )


def prepare_for(config: DictConfig, overrides: list[Override], swept: bool) -> None:
    """Add the keys that these overrides may set, before Hydra applies them.

    If anything is `swept`, a class may not be known yet, and each job checks its own settings.
    """
    for override in overrides:
        is_target = override.key_or_group.endswith("._target_") and not override.is_hydra_override()
        if is_target and not override.is_sweep_override():
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
    _fill_defaults(config, "")
    for override in overrides:
        _make_room(config, override, swept)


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
        is_mapping = isinstance(node, DictConfig) and node != None  # noqa: E711 (a node can stand for null)
        if not is_mapping or override.is_delete():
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
        node = dict(node.items_ex(resolve=False)).get(part)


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
