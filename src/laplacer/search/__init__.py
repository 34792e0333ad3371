"""List scheduling, local search and coarsening."""

from laplacer.search.tracker import Candidate, Search, observing, penalized

__all__ = ["Candidate", "Search", "observing", "penalized"]
