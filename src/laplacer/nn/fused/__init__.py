"""Layers that handle all relations of a heterogeneous graph in one pass, as in HiFuse."""
