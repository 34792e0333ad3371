"""Placement methods, one per file, behind one protocol."""

from laplacer.placers.budget import Budget
from laplacer.placers.catalog import PLACERS
from laplacer.placers.entry import place
from laplacer.placers.protocol import Placer, SearchPlacer
from laplacer.placers.random_search import RandomSearch as RandomSearch
from laplacer.placers.single import Single as Single

__all__ = ["PLACERS", "Budget", "Placer", "SearchPlacer", "place"]
