"""Placement methods, one per file, behind one protocol."""

from laplacer.placers.anneal import Anneal
from laplacer.placers.brkga import Brkga
from laplacer.placers.budget import Budget as Budget
from laplacer.placers.catalog import PLACERS
from laplacer.placers.cem import CrossEntropy
from laplacer.placers.contiguous import Contiguous
from laplacer.placers.entry import place as place
from laplacer.placers.exact import Exact
from laplacer.placers.heft import Heft, HeftContention
from laplacer.placers.layers import Layers
from laplacer.placers.lpca_gat import LpcaGat
from laplacer.placers.m_etf import MEtf
from laplacer.placers.m_topo import MTopo
from laplacer.placers.metis import Metis
from laplacer.placers.placeto import Placeto, PlacetoGraphSAGE, PlacetoPGNN
from laplacer.placers.pretrained import Pretrained
from laplacer.placers.protocol import Placer, SearchPlacer
from laplacer.placers.random_search import RandomSearch
from laplacer.placers.single import Single

__all__ = [
    "PLACERS",
    "Anneal",
    "Brkga",
    "Contiguous",
    "CrossEntropy",
    "Exact",
    "Heft",
    "HeftContention",
    "Layers",
    "LpcaGat",
    "MEtf",
    "MTopo",
    "Metis",
    "Placer",
    "Placeto",
    "PlacetoGraphSAGE",
    "PlacetoPGNN",
    "Pretrained",
    "RandomSearch",
    "SearchPlacer",
    "Single",
]
