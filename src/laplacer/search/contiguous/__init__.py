"""Lining the groups up, and cutting the line into one stage for each device."""

from laplacer.search.contiguous.scoring import score_contiguous

__all__ = ["score_contiguous"]
