"""The errors that laplacer raises, and the helpers that word them."""

import difflib
import errno
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
USE_DISPATCH = 'To run the model\'s own code, place with granularity="module" and use laplacer.dispatch.'
_MOST_COMPARED, _LONGEST_COMPARED = 5000, 200  # names and characters, to keep `suggest` quick
# Control characters, the marks that reorder or break a line, and the bytes of a path that are no UTF-8.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class LaplacerError(Exception):
    """A refusal. The message names the file, the place, the bad value and the remedy."""

    def __str__(self) -> str:
        return escape_message(super().__str__())


class NoFitError(LaplacerError):
    """No plan fits in memory. `proved` tells "none exists" from "none was found"."""

    def __init__(self, message: str, proved: bool = False) -> None:
        super().__init__(message)
        self.proved = proved


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a mistyped name: the nearest known one, or else a short list."""
    by_folded = {option.casefold(): option for option in islice(known, _MOST_COMPARED)}
    nearest = difflib.get_close_matches(name[:_LONGEST_COMPARED].casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    options = list(by_folded.values())
    return f"Choose from: {escape_controls(', '.join(options[:20]))}{', ...' if len(options) > 20 else '.'}"


def printable(name: object) -> str:
    """The name, with `?` for any bytes that are no UTF-8. A name that comes from a path may hold some."""
    return str(name).encode(errors="replace").decode()


def escape_controls(text: str) -> str:
    """One line that is safe to print: each control character is spelled as Python would, such as `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def escape_message(text: str) -> str:
    """Escape each line, and indent all but the first, so that none can pass for another message."""
    return "\n  ".join(escape_controls(line) for line in re.split(r"\n(?:  )?", text))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LaplacerError(
            f"This needs {module}, which did not import ({error}). "
            f'In your clone of laplacer, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def private_names_of(package: str, version: str, tried: str) -> Iterator[None]:
    """Wrap the use of a library's private names, so that a version that lacks one is refused clearly."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise LaplacerError(
            f"{package} {version} lacks a private name that laplacer needs ({error}). "
            f"laplacer was tried with {package} {tried}. Install one of those versions."
        ) from error
