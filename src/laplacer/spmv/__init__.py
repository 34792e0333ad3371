"""Sparse matrix-vector products split among devices by a performance model."""

from laplacer.spmv.api import optimize, plan
from laplacer.spmv.devices import fit_device
from laplacer.spmv.formats import FORMATS
from laplacer.spmv.layout import Block, Layout
from laplacer.spmv.market import read_matrix
from laplacer.spmv.model import DeviceModel

__all__ = [
    "FORMATS",
    "Block",
    "DeviceModel",
    "Layout",
    "fit_device",
    "optimize",
    "plan",
    "read_matrix",
]
