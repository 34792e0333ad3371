"""Quoting names and paths, so that Hydra's grammar takes them as they were typed."""

import os
import re
from collections.abc import Collection

from hydra.core.override_parser.types import Quote, QuotedString

from laplacer.errors import LaplacerError

_ODD = re.compile(r"[^-\w./]", re.ASCII)
_SWEEP = re.compile(r"(choice|range|glob|sort|shuffle)\(.*\)")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def protect(override: str, text_keys: Collection[str], multirun: bool) -> str:
    """Quote text keys and files' paths. Under --multirun a comma sweeps, unless it is part of a path."""
    name, equals, value = override.partition("=")
    if not equals and not name.startswith("~"):
        raise LaplacerError(f"{override!r} is not key=value. Put a value that holds spaces in quotes.")
    is_file = bool(_ODD.search(value)) and os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113
    if name.lstrip("+") not in text_keys and not is_file:
        return override
    if not value.strip():
        raise LaplacerError(f"{name} is empty. Give it a value, or leave it out.")
    if not path_exists(value) and (
        value == "null" or value[0] == value[-1] in "'\"" or _SWEEP.fullmatch(value)
    ):
        return override
    choices = split_paths(value) if multirun and name != "out" else [value]
    return f"{name}={','.join(map(quoted, choices))}"


def split_paths(value: str) -> list[str]:
    """Split at each comma that is no part of an existing path."""
    pieces, choices = value.split(","), []
    while pieces:
        longest = next((n for n in range(len(pieces), 1, -1) if path_exists(",".join(pieces[:n]))), 1)
        choices.append(",".join(pieces[:longest]))
        del pieces[:longest]
    return choices


def path_exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))  # noqa: PTH111 (never raises, as Path's would)
