"""Seeded variations on published neural architectures, traced: realistic graphs to train a placer on."""

from importlib import import_module

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph

# A family is the function of its name in that module. They go by name because the modules import torch.
_FAMILIES = {
    "images": ("inception", "inception_resnet", "resnext", "split_blocks", "densenet"),
    "cells": ("searched_cells", "randwire"),
    "pyramids": ("hrnet", "unet", "detector"),
    "transformers": ("transformer", "two_towers", "conformer"),
    "sequences": ("recurrent", "wavenet", "experts"),
}
_MODULES = {family: module for module, families in _FAMILIES.items() for family in families}
ARCHITECTURES = tuple(_MODULES)


def trace_architecture(family: str, seed: int) -> Graph:
    """The seed draws the sizes, the wiring, the batch size, the precision and whether the step trains."""
    if family not in _MODULES:
        raise LaplacerError(f"architecture {family!r} is not known. {suggest(family, ARCHITECTURES)}")
    from laplacer.sources.architectures.task import draw_example

    build = getattr(import_module(f"{__name__}.{_MODULES[family]}"), family)
    return draw_example(f"{family}-{seed}", build).graph()
