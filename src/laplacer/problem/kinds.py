"""From a GPU's name, as a user or NVIDIA's driver writes it, to a known kind.

A name counts only if every word of it is understood. `RTX 3090 Ti` and `H100 NVL` are other GPUs than
`RTX 3090` and `H100`, and no list of such suffixes would stay complete.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from laplacer.errors import suggest
from laplacer.problem.hardware import A100_80GB_PCIE_MEMORY_BANDWIDTH, KINDS, PORTS, fold_kind

_LONGEST_NAME = 200
_SIZE_TOLERANCE = 0.05  # drivers report a little less memory than the datasheet
_KIND_OF_FOLDED = {fold_kind(kind): kind for kind in KINDS}

# These match a name in lower case, with spaces for its punctuation.
_BRAND = r"nvidia|tesla|geforce"
_FAMILY = r"(?:[vah] ?100|t4|(?:rtx ?)?[34]090)(?!\d)"
_WORD = re.compile(
    rf" *(?:(?P<family>{_FAMILY})"
    r"|(?!\dg\b|\d{1,3} ?m)(?P<size>\d+(?:\.\d+)?) ?(?P<prefix>[gm])i?b?(?![a-z])"  # 3g is a MIG slice
    r"|(?P<pcie>pci ?e(?:xpress)?)"
    r"|(?P<sxm>sxm[2-5]?|hbm3|[dh]gxs?)"
    r"|(?<=gb )(?:ls|n)$|pg509 200"  # boards of the same GPU, as in Tesla V100-SXM2-32GB-LS
    rf"|{_BRAND}|volta|turing|ampere|hopper|hbm2e?|gddr6x?|nvlink|tensor core|founders edition|fe\b|gpu) *"
)
# Real GPUs whose names are close to a known one's. They are no typing mistakes.
_OTHER_GPU = re.compile(
    r"(?<![a-z])(?:ti|super|nvl)\b"
    r"|\b(?:laptop|mobile|mig|grid|quadro|titan|gtx|(?:rtx)?4090 ?d|[va]100[sx]|gv100|t4g"
    r"|a(?:2|10g?|16|30|40|800|[2-6][05]00)|h(?:20|200|800)|g?[bh][123]00(?<!\bh100)|l\d+s?|[kmp]\d+"
    r"|t(?:40|[456]00|[12]000)|mi\d+x?|rtx ?a\d+|(?:rtx ?)?(?![34]090)[2-68]\d\d0)\b"
)


class KnownGpu(NamedTuple):
    family: str  # a key of PORTS
    kind: str  # a key of KINDS
    figures: dict[str, float]  # those that the name sets, over the kind's
    is_pcie: bool


def read_gpu_name(name: str) -> KnownGpu | None:
    """`None` if the name is another GPU's, or holds anything that is not understood."""
    if len(name) > _LONGEST_NAME:
        return None
    if kind := _KIND_OF_FOLDED.get(fold_kind(name)):
        return KnownGpu(kind.partition("-")[0], kind, {}, kind.endswith("PCIe"))
    text = _plain(name)
    words = list(_WORD.finditer(text))
    families = {_family(word["family"]) for word in words if word["family"]}
    sizes = [float(word["size"]) * {"g": 2**30, "m": 2**20}[word["prefix"]] for word in words if word["size"]]
    if "".join(word[0] for word in words) != text or len(families) != 1:
        return None
    (family,) = families
    is_pcie = any(word["pcie"] for word in words) or (family == "H100" and "hbm2" in text)
    if is_pcie and any(word["sxm"] for word in words):
        return None
    if not all(size and _is_near(size, sizes[0]) for size in sizes):
        return None
    figures = {"memory": min(sizes)} if sizes else {}
    if family == "A100" and sizes and _is_near(sizes[0], KINDS["A100-80GB"]["memory"]):
        figures |= {"memory_bandwidth": A100_80GB_PCIE_MEMORY_BANDWIDTH} if is_pcie else {}
        return KnownGpu(family, "A100-80GB", figures, is_pcie)
    kind = f"{family}-PCIe" if is_pcie and f"{family}-PCIe" in KINDS else family
    return KnownGpu(family, kind, figures, is_pcie)


def nearest_family(name: str) -> str | None:
    """`RTX3090` for `RTX 3090 Ti` too. Whoever takes figures from it says that they are assumed."""
    if gpu := read_gpu_name(name):
        return gpu.family
    found = re.search(rf"(?<![a-z0-9]){_FAMILY}", _plain(name))
    return _family(found[0]) if found else None


def is_other_gpu(name: str) -> bool:
    return bool(_OTHER_GPU.search(_plain(name)))


def suggest_kind(name: str) -> str:
    """The remedy for a name that is not known. It never offers one GPU for another."""
    if is_other_gpu(name):
        return f"The known kinds are {', '.join(KINDS)}."
    family = nearest_family(name)
    kinds = [kind for kind in KINDS if family in (None, kind.partition("-")[0])]
    return suggest(without_brand(name), kinds)


def without_brand(name: str) -> str:
    """`h100-pci` for `NVIDIA H100 PCI`. The brand's letters would decide which known name is nearest."""
    return "-".join(re.sub(_BRAND, "", _plain(name)).split())


def measured_kinds(kind: str, flops: float | None, measured: Iterable[str]) -> list[str]:
    """The names among `measured` whose op times hold for a device of this kind and rate.

    Its own name comes first. Failing that, a device with a datasheet's rate takes any name of its GPU.
    """
    names, gpu = list(measured), read_gpu_name(kind)
    own = [name for name in names if fold_kind(name) == fold_kind(kind)]
    if own or gpu is None or flops != KINDS[gpu.kind]["flops"]:
        return own
    return [name for name in names if (other := read_gpu_name(name)) and other.kind == gpu.kind]


def _plain(name: str) -> str:
    without_marks = re.sub("[®™]", " ", name[:_LONGEST_NAME])
    text = unicodedata.normalize("NFKC", without_marks).casefold()
    return " ".join(re.sub(r"[-_,:()\[\]\u2010-\u2015]", " ", text).split()).rstrip(".")


def _family(word: str) -> str:
    return next(family for family in PORTS if family.casefold().endswith(fold_kind(word)))


def _is_near(size: float, other: float) -> bool:
    return abs(size - other) <= _SIZE_TOLERANCE * other
