"""Placement methods, one per file, behind one protocol."""

from laplacer.placers.anneal import Anneal as Anneal
from laplacer.placers.brkga import Brkga as Brkga
from laplacer.placers.budget import Budget
from laplacer.placers.catalog import PLACERS
from laplacer.placers.cem import CrossEntropy as CrossEntropy
from laplacer.placers.contiguous import Contiguous as Contiguous
from laplacer.placers.entry import place
from laplacer.placers.exact import Exact as Exact
from laplacer.placers.heft import Heft as Heft
from laplacer.placers.layers import Layers as Layers
from laplacer.placers.lpca_gat import LpcaGat as LpcaGat
from laplacer.placers.m_etf import MEtf as MEtf
from laplacer.placers.m_topo import MTopo as MTopo
from laplacer.placers.metis import Metis as Metis
from laplacer.placers.placeto import Placeto as Placeto
from laplacer.placers.placeto import PlacetoGraphSAGE as PlacetoGraphSAGE
from laplacer.placers.placeto import PlacetoPGNN as PlacetoPGNN
from laplacer.placers.pretrained import Pretrained as Pretrained
from laplacer.placers.protocol import Placer, SearchPlacer
from laplacer.placers.random_search import RandomSearch as RandomSearch
from laplacer.placers.single import Single as Single

__all__ = ["PLACERS", "Budget", "Placer", "SearchPlacer", "place"]
