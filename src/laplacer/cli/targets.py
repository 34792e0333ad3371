"""From a config with a `_target_` to the object that it describes."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from laplacer.errors import LaplacerError, suggest

_CONVERSIONS = ("none", "partial", "object", "all")
_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
_SET_BY_LAPLACER = ("graph", "cluster", "microbatches")


def locate(target: object, where: str) -> Any:
    """The class or function with this dotted name, which may live in the current directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        with _silenced(logging.getLogger(get_object.__module__)):  # it logs the error that it raises
            found = get_object(str(target))
    except (ImportError, ValueError) as error:
        parent, _, name = str(target).rpartition(".")
        if (module := sys.modules.get(parent)) and isinstance(error.__cause__, ModuleNotFoundError):
            known = (one for one, value in vars(module).items() if callable(value))
            raise LaplacerError(
                f"{where}._target_: {parent} has no {name!r}. {suggest(name, known)}"
            ) from None
        reason = error.__cause__ or str(error).splitlines()[0]
        raise LaplacerError(
            f"{where}._target_ = {target!r} did not import ({reason}). Give <module>.<class>, "
            "from an installed package or a file in the current directory."
        ) from None
    if not callable(found):
        raise LaplacerError(f"{where}._target_ = {target!r} is no class or function. Give <module>.<class>.")
    return found


def _parameters(target: object, where: str) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(locate(target, where)).parameters.values())
    except ValueError:  # written in C, with no signature on record
        return [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]


def defaults_of(target: object, where: str) -> dict[str, Any]:
    """The target's own defaults, as far as YAML can hold them."""
    return {
        parameter.name: _plain(parameter.default)
        for parameter in _parameters(target, where)
        if isinstance(parameter.default, bool | int | float | str | None)
        and parameter.name not in _SET_BY_LAPLACER
    }


def _plain(value: Any) -> Any:
    """OmegaConf refuses a subclass of str, unless it is an enum."""
    return str(value) if isinstance(value, str) and not isinstance(value, Enum) else value


def check_setting(target: object, name: str, where: str) -> None:
    parameters = _parameters(target, where)
    known = [parameter.name for parameter in parameters if parameter.name not in _SET_BY_LAPLACER]
    if name not in (*known, *_HYDRA_KEYS) and not any(one.kind == one.VAR_KEYWORD for one in parameters):
        remedy = suggest(name, known) if known else "It has no settings at all."
        raise LaplacerError(f"{where}.{name} is no setting of {target}. {remedy}")


def _check_settings(node: Mapping[str, Any], where: str) -> None:
    """Check nested classes too, such as an encoder, which would otherwise fail only in the search."""
    for name, value in node.items():
        check_setting(node["_target_"], name, where)
        if name in ("_partial_", "_recursive_") and not isinstance(value, bool):
            raise LaplacerError(f"{where}.{name} = {value!r}. Give true or false.")
        if name == "_convert_" and value not in _CONVERSIONS:
            raise LaplacerError(f"{where}.{name} = {value!r}. {suggest(str(value), _CONVERSIONS)}")
        if isinstance(value, Mapping) and "_target_" in value:
            _check_settings(value, f"{where}.{name}")
    if not node.keys() & {"in_channels", "_partial_", "_args_"}:
        needed = [one.name for one in _parameters(node["_target_"], where) if one.default is one.empty]
        if "in_channels" in needed:
            raise LaplacerError(f"{where} needs in_channels. Add `_partial_: true`, and laplacer gives it.")


def build(node: Any, where: str, **extra: Any) -> Any:
    """Instantiate the value of a `schema.group` key. `where` is that key."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise LaplacerError(f"{where} = {node!r} names no class. Add `_target_: <module>.<class>` to it.")
    _check_settings(node, where)
    try:
        made = instantiate({"_convert_": "all", **node}, **extra)
    except InstantiationException as error:
        if isinstance(error.__cause__, LaplacerError):
            raise error.__cause__ from None
        raise LaplacerError(
            f"{where}: {node['_target_']} could not be made: {error.__cause__ or error}"
        ) from None
    if where == "placer":
        _check_placer(made, node["_target_"])
    if where == "cost_model" and not hasattr(locate(node["_target_"], where), "step_times"):
        return partial(_make_cost_model, made, node["_target_"])
    return made


def _check_placer(placer: Any, target: object) -> None:
    if isinstance(placer, str):  # a function may choose a built-in placer by its name
        return
    try:
        inspect.signature(placer.place).bind("simulator", "budget", "seed")
    except ValueError:  # written in C, with no signature on record
        return
    except (AttributeError, TypeError):
        raise LaplacerError(
            f"placer._target_: {target} is no placer. Give it place(simulator, budget, seed), "
            "and leave `_partial_` out."
        ) from None


def _make_cost_model(factory: Callable[..., Any], target: object, graph: Any, cluster: Any) -> Any:
    """Only a call can tell a function that makes a cost model from an unrelated one."""
    try:
        return factory(graph, cluster)
    except (LaplacerError, MemoryError):
        raise
    except Exception as error:
        raise LaplacerError(
            f"cost_model._target_: {target} made no cost model of a graph and a cluster "
            f"({type(error).__name__}: {error}). Name a class with step_times and fits."
        ) from None


@contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
