"""Warm starts: finding the nearest solved graph, and carrying its plan over."""
