"""A dry run: what `apply` returns takes one step, on fake tensors and PyTorch's fake process group.

`rank.py` runs one rank, and `comparison.py` sets what it held and sent beside the plan's figures.
"""
