"""From a verb's arguments to a Hydra that is set up for it."""

import re
import reprlib
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, get_type_hints

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import MISSING

from laplacer.cli.command import Command, in_our_words
from laplacer.cli.hydra_internals import PRIMARY, get_args_parser, initialized, show
from laplacer.cli.limits import count_values
from laplacer.cli.quoting import protect
from laplacer.cli.schema import describe
from laplacer.errors import NO_SPACE, LaplacerError
from laplacer.problem.files import as_path

_HYDRA_OPTIONS = """\
  --cfg job          show the config with all its defaults, and stop
  --multirun         run every combination of comma-separated values, each in a folder under `out`
  --config-dir DIR   also look for config files in DIR
  --hydra-help       Hydra's other options"""


def drive(verb: str, arguments: Sequence[str]) -> None:
    module, parser = import_module(f"laplacer.cli.{verb}"), get_args_parser()
    parser.prog, parser.usage = f"laplacer {verb}", "%(prog)s [key=value ...] [options]; see --help"
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        rows = "\n".join(f"  {name:<28} {meaning}" for name, meaning in describe(module.Config))
        print(f"{module.__doc__.strip()}\n\nKeys (??? is required):\n{rows}\n\nOptions:\n{_HYDRA_OPTIONS}")  # type: ignore[union-attr]
        return
    if options.experimental_rerun:
        raise LaplacerError("--experimental-rerun loads a pickle. Use --config-dir OUT --config-name config.")
    if options.shell_completion:
        raise LaplacerError("Hydra's shell completion cannot see past the verb. `--help` lists the keys.")
    unset = [f"{one.name}=null" for one in fields(module.Config) if one.metadata.get("choice", "") is None]
    options.overrides = [one for one in options.overrides if one not in unset]  # Hydra refuses this default
    given = {one.lstrip("+").partition("=")[0] for one in options.overrides}
    if (
        "strategy" not in given
        and not options.config_name
        and any(one.startswith("strategy.") for one in given)
    ):
        options.overrides.insert(0, "strategy=auto")  # a field alone asks for a strategy too
    multirun = options.multirun or "hydra.mode=MULTIRUN" in options.overrides
    text_keys = [name for name, kind in get_type_hints(module.Config).items() if kind in (str, str | None)]
    overrides = [protect(override, text_keys, multirun) for override in options.overrides]
    with (
        _hydra_failures_explained(options),
        in_our_words(),
        _hydra_for(verb, module.Config, options),
    ):
        for override in overrides:
            _check_grammar(override)
        if options.hydra_help or options.cfg or options.info:
            show(parser, options, overrides)
        else:
            getattr(module, "launch", Command.start)(Command(verb, overrides, multirun))


def _check_grammar(override: str) -> None:
    """Hydra lets Python's own errors through, such as for a huge number or `range(0,4,0)`."""
    try:
        if (parsed := OverridesParser.create().parse_overrides([override])[0]).is_range_sweep():
            count_values(parsed)
    except (ValueError, ArithmeticError, RecursionError) as error:
        reason = str(error).partition(";")[0] if isinstance(error, ValueError) else "Hydra cannot read this"
        raise LaplacerError(f"{reprlib.repr(override)}: {reason}. Change it.") from None


@contextmanager
def _hydra_failures_explained(options: Namespace) -> Iterator[None]:
    """Hydra checks few of its own keys, and fails on a bad one with whatever error Python raises."""
    try:
        yield
    except (LaplacerError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        suspects = [one[:200] for one in options.overrides if re.match(r"[+~]*hydra\b", one)]
        if not suspects and (folder := options.config_dir or options.config_path):
            suspects = [f"the config files in {folder}"]
        is_disk_full = isinstance(error, OSError) and error.errno in NO_SPACE
        if is_disk_full or not suspects or not _is_from_hydra(error):
            raise
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        raise LaplacerError(
            f"Hydra cannot run with {', '.join(suspects)} ({reason}). Correct or drop the `hydra` keys; "
            "`--cfg hydra` shows their defaults."
        ) from None


def _is_from_hydra(error: Exception) -> bool:
    """A job's own exception is raised again by `JobReturn.return_value`, and keeps its traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_job = any(frame.f_code.co_name == "return_value" for frame in frames)
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    return "hydra" in packages and not is_from_job


@contextmanager
def _hydra_for(verb: str, schema: Any, options: Namespace) -> Iterator[None]:
    """The primary config is the verb's schema, its groups, and the user's --config-name if any."""
    version.setbase("1.3")
    groups = {one.name: one.metadata["choice"] for one in fields(schema) if "choice" in one.metadata}
    own = [options.config_name] if options.config_name else []
    given = {re.split("[=@]", override.lstrip("+"))[0] for override in options.overrides}
    # A choice on the command line wins over the user's file, and that over the verb's default.
    before = [{name: one} for name, one in groups.items() if name not in given and one != MISSING]
    defaults = ["_self_", *before, *own, *({name: one} for name, one in groups.items() if name in given)]
    quiet: dict[str, Any] = {"run": {"dir": "."}, "output_subdir": None}  # a verb writes only under `out`
    own_loggers = {name: {"level": "INFO"} for name in ("hydra", "hydra_plugins")}
    quiet["hydra_logging"] = {"root": {"level": "WARNING"}, "loggers": own_loggers}  # not every library's
    ConfigStore.instance().store(f"{PRIMARY}_schema", schema)
    ConfigStore.instance().store(
        PRIMARY,
        {
            "defaults": [f"{PRIMARY}_schema", *defaults, {"override hydra/job_logging": "none"}],
            "hydra": quiet,
        },
    )
    folders = [_config_folder(one) for one in (options.config_path, options.config_dir) if one]
    with initialized(verb, folders):
        for name, choice in groups.items():
            if choice == MISSING and name not in given and not (own or options.hydra_help):
                known = ", ".join(GlobalHydra.instance().config_loader().get_group_options(name))
                raise LaplacerError(f"{name} is missing. Add {name}=..., one of: {known}.")
        yield


def _config_folder(folder: str) -> Path:
    if not (path := as_path(folder).resolve()).is_dir():
        raise LaplacerError(f"--config-dir {folder} is no folder. Give the one that holds placer/, say.")
    return path
