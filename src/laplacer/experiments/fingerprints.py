"""Digests of the code and files that decide a result, so that a saved one is not reused after a change."""

import hashlib
import inspect
import os
import pydoc
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_LIBRARY = Path(__file__).parents[1]
# All that a search runs. A graph's source is not here, because a cell's key holds the graph itself.
_DECISIVE = (
    *("problem", "lowering", "collectives", "cost", "similarity", "search", "rl", "nn", "placers"),
    *("compiler", "heaps.py", "jit.py", "simd.py", "timing.py", "sources/options.py"),
    *("experiments/jobs.py", "experiments/measure.py"),
)


def code_fingerprint(*recipes: Mapping[str, Any]) -> str:
    """A digest of the library's files that a search runs, and of the files that the recipes name."""
    return _digest([*_library_files(), *(path for recipe in recipes for path in _paths_in(recipe))])


def recipe_fingerprint(recipe: Mapping[str, Any]) -> str:
    """A digest of the files that a recipe names. A recipe is the config of a placer or a cost model."""
    return _digest(_paths_in(recipe))


def training_fingerprint() -> str:
    """A digest of the library's files that a training runs, with those that make the training graphs."""
    return _digest([*_library_files(), *sorted((_LIBRARY / "sources").rglob("*.py"))])


def _library_files() -> list[Path]:
    found = (path for part in _DECISIVE for path in (_LIBRARY / part, *(_LIBRARY / part).rglob("*")))
    return sorted(path for path in found if path.suffix in (".py", ".yaml", ".safetensors"))


def _digest(paths: Iterable[Path | str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with Path(path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _paths_in(recipe: Mapping[str, Any]) -> Iterator[str]:
    """The modules that a recipe names, and its settings that are files, such as weights."""
    for name, value in recipe.items():
        if isinstance(value, Mapping):
            yield from _paths_in(value)
        elif isinstance(value, list):
            yield from _paths_in({str(index): one for index, one in enumerate(value)})
        elif name == "_target_":
            yield from filter(None, [getattr(inspect.getmodule(pydoc.locate(value)), "__file__", None)])
        elif isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113 (takes any text)
            yield value
