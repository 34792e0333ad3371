"""The built-in placers, by name."""

from laplacer.errors import LaplacerError, suggest
from laplacer.placers.anneal import Anneal
from laplacer.placers.brkga import Brkga
from laplacer.placers.cem import CrossEntropy
from laplacer.placers.contiguous import Contiguous
from laplacer.placers.exact import Exact
from laplacer.placers.heft import Heft, HeftContention
from laplacer.placers.layers import Layers
from laplacer.placers.lpca_gat import LpcaGat
from laplacer.placers.m_etf import MEtf
from laplacer.placers.m_topo import MTopo
from laplacer.placers.metis import Metis
from laplacer.placers.placeto import Placeto, PlacetoGraphSAGE, PlacetoPGNN
from laplacer.placers.pretrained import Pretrained
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.random_search import RandomSearch
from laplacer.placers.single import Single

_CLASSES: list[type[SearchPlacer]] = [
    Anneal,
    Exact,
    Heft,
    HeftContention,
    Brkga,
    CrossEntropy,
    Contiguous,
    Layers,
    MEtf,
    MTopo,
    Metis,
    Placeto,
    PlacetoGraphSAGE,
    PlacetoPGNN,
    LpcaGat,
    Pretrained,
    RandomSearch,
    Single,
]
PLACERS = {kind.name: kind for kind in _CLASSES}


def placer_named(name: str) -> SearchPlacer:
    if name.casefold() not in PLACERS:
        raise LaplacerError(f"there is no placer {name!r}. {suggest(name, PLACERS)}")
    return PLACERS[name.casefold()]()
