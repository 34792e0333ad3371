"""From a GPU's name, as a user or NVIDIA's driver writes it, to a cluster file's device entry."""

import re
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.hardware import KINDS, fold_kind


class Ports(NamedTuple):
    pcie_generation: int
    nvlinks: int


PORTS = {
    "V100": Ports(3, 6),
    "T4": Ports(3, 0),
    "A100": Ports(4, 12),
    "RTX3090": Ports(4, 4),
    "RTX4090": Ports(4, 0),
    "H100": Ports(5, 18),
}
_FAMILY = re.compile(r"(?<![a-z0-9])(v100|a100|h100|t4|(?:rtx)?[\s_-]?[34]090)(?!\d)", re.IGNORECASE)


def family_of(name: str) -> str | None:
    """`A100` for `NVIDIA A100-SXM4-80GB`."""
    found = _FAMILY.search(name)
    return found and next(family for family in PORTS if family.casefold().endswith(fold_kind(found[1])))


def device_entry(name: str) -> dict[str, Any]:
    """The nearest known kind. A size in the name, as in `V100-32GB`, is its memory."""
    if not (family := family_of(name)):
        raise LaplacerError(
            f"the GPU kind {name!r} is not known. {suggest(name, KINDS)} For another GPU, name the nearest "
            "of these with its memory, as in A100-48GB."
        )
    size = re.search(r"[\s_-](\d{1,4})\s?Gi?B", name, re.IGNORECASE)
    variants = [f"{family}-{size[1]}GB"] if size else []
    variants += [f"{family}-PCIe"] * ("pcie" in name.casefold())
    kind = next((variant for variant in variants if variant in KINDS), family)
    return {"kind": kind} | ({"memory": int(size[1]) * 2**30} if size else {})
