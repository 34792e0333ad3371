"""The built-in placers, by name."""

from laplacer.errors import LaplacerError, suggest
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.random_search import RandomSearch
from laplacer.placers.single import Single

_CLASSES: list[type[SearchPlacer]] = [
    RandomSearch,
    Single,
]
PLACERS = {kind.name: kind for kind in _CLASSES}


def placer_named(name: str) -> SearchPlacer:
    if name.casefold() not in PLACERS:
        raise LaplacerError(f"there is no placer {name!r}. {suggest(name, PLACERS)}")
    return PLACERS[name.casefold()]()
