"""From a GPU's name, as a user or NVIDIA's driver writes it, to a known kind.

A name counts only if every word of it is understood. `RTX 3090 Ti` and `H200 NVL` are other GPUs than
`RTX 3090` and `H200`, and no list of such suffixes would stay complete.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from laplacer.errors import suggest
from laplacer.problem.hardware import FAMILIES, KINDS, Datasheet, fold_kind, usual_reserve

_LONGEST_NAME = 200
_SIZE_TOLERANCE = 0.05  # drivers report a little less memory than the datasheet
_KIND_OF_FOLDED = {fold_kind(kind): kind for kind in KINDS}


def _spellings(family: str) -> str:
    """A pattern for the family's name, with or without spaces, and `RTX` where people add or drop it."""
    pattern = " ?".join(re.findall(r"[a-z]+|\d+", family.casefold()))
    return re.sub(r"^rtx \?|^(?=a \?6000)", "(?:rtx ?)?", pattern)


# These match a name in lower case, with spaces for its punctuation.
_BRAND = r"nvidia|tesla|geforce|amd|instinct"
_FAMILY = rf"(?:{'|'.join(map(_spellings, FAMILIES))})(?!\d)"
_WORD = re.compile(
    rf" *(?:(?P<family>{_FAMILY})"
    r"|(?!\dg\b|\d{1,3} ?m)(?P<size>\d+(?:\.\d+)?) ?(?P<prefix>[gm])i?b?(?![a-z])"  # 3g is a MIG slice
    r"|(?P<pcie>pci ?e(?:xpress)?)"
    r"|(?P<sxm>sxm[2-6]?|hbm3e?|[dh]gxs?|oam)"
    r"|(?P<edition>nvl\b|max ?q|server|laptop)"
    r"|(?<=gb )(?:ls|n)$|pg509 200"  # boards of the same GPU, as in Tesla V100-SXM2-32GB-LS
    rf"|{_BRAND}|pascal|volta|turing|ampere|hopper|blackwell|hbm2e?|gddr[67]x?|nvlink|tensor core"
    r"|founders|workstation|edition|fe\b|gpu) *"
)
# Real GPUs whose names are close to a known one's. They are no typing mistakes.
_OTHER_GPU = re.compile(
    r"(?<![a-z])(?:ti|super|nvl)\b"
    r"|\b(?:laptop|mobile|mig|grid|quadro|titan|gtx|ada|(?:rtx)?[45]090 ?d|[va]100[sx]|gv100|t4g"
    r"|a(?:2|10|16|30|800|[2-5][05]00)|h(?:20|800)|g?[bh][123]00(?<!\bh[12]00)(?<!\bb200)|l(?!4\b|40s)\d+s?"
    r"|[kmp]\d+|t(?:40|[456]00|[12]000)|mi\d+[ax]?|rtx ?a\d+|(?:rtx ?)?(?![345]090)[2-68]\d\d0)\b"
)


class KnownGpu(NamedTuple):
    family: str  # a key of FAMILIES
    kind: str  # a key of KINDS
    figures: dict[str, float]  # those that the name gives, such as a memory size. They replace the kind's
    is_pcie: bool

    def device_entry(self) -> dict[str, Any]:
        """For a cluster file. A size in the name is the GPU's whole memory, so it has a reserve too."""
        reserve = {"reserve": usual_reserve(self.figures["memory"])} if "memory" in self.figures else {}
        return {"kind": self.kind, **self.figures, **reserve}


@lru_cache(maxsize=256)
def read_gpu_name(name: str) -> KnownGpu | None:
    """The known GPU that a name stands for. `None` for another GPU, or if any word is not understood."""
    if len(name) > _LONGEST_NAME:
        return None
    if kind := _KIND_OF_FOLDED.get(fold_kind(name)):
        return KnownGpu(KINDS[kind].family, kind, {}, KINDS[kind].edition == "pcie")
    text = _normalized(name)
    words = list(_WORD.finditer(text))
    families = {_family(word["family"]) for word in words if word["family"]}
    editions = {fold_kind(word["edition"]) for word in words if word["edition"]} or {""}
    sizes = [float(word["size"]) * {"g": 2**30, "m": 2**20}[word["prefix"]] for word in words if word["size"]]
    if "".join(word[0] for word in words) != text or len(families) != 1 or len(editions) != 1:
        return None
    if not all(size and _is_near(size, sizes[0]) for size in sizes):
        return None
    (family,), (edition,), size = families, editions, min(sizes, default=None)
    is_pcie = any(word["pcie"] for word in words) or (family == "H100" and "hbm2" in text)
    is_sxm = any(word["sxm"] for word in words)
    sheet = _best_match(family, edition, is_pcie, size)
    if sheet is None or (is_sxm and (is_pcie or sheet.edition == "pcie")):
        return None
    figures = {"memory": size} if size and size / 2**30 not in sheet.sold_as else {}
    if is_pcie and sheet.memory_bandwidth_as_card != sheet.memory_bandwidth:
        figures["memory_bandwidth"] = sheet.memory_bandwidth_as_card
    return KnownGpu(family, sheet.kind, figures, is_pcie)


def _best_match(family: str, edition: str, is_pcie: bool, size: float | None) -> Datasheet | None:
    """Among a family's kinds of this edition, the size decides first, and then how it is plugged in."""
    editions = (edition,) if edition else ("", "pcie")
    return min(
        (sheet for sheet in KINDS.values() if sheet.family == family and sheet.edition in editions),
        key=lambda sheet: (not (size and _is_near(size, sheet.memory)), (sheet.edition == "pcie") != is_pcie),
        default=None,
    )


def named_size(name: str) -> float | None:
    """The whole memory of a known GPU, if its name gives a size."""
    gpu = read_gpu_name(name)
    if gpu and any(word["size"] for word in _WORD.finditer(_normalized(name))):
        return gpu.figures.get("memory", KINDS[gpu.kind].memory)
    return None


def nearest_family(name: str) -> str | None:
    """The family that a name mentions, even for another GPU: `RTX3090` for `RTX 3090 Ti`.

    A caller that takes figures from that family must warn that they are assumed.
    """
    if gpu := read_gpu_name(name):
        return gpu.family
    found = re.search(rf"(?<![a-z0-9]){_FAMILY}", _normalized(name))
    return _family(found[0]) if found else None


def is_other_gpu(name: str) -> bool:
    return bool(_OTHER_GPU.search(_normalized(name)))


def suggest_kind(name: str) -> str:
    """The remedy for a name that is not known. It never offers one GPU for another."""
    if is_other_gpu(name):
        return f"The known kinds are {', '.join(KINDS)}."
    family = nearest_family(name)
    kinds = [kind for kind in KINDS if family in (None, KINDS[kind].family)]
    return suggest(without_brand(name), kinds)


def without_brand(name: str) -> str:
    """Turn `NVIDIA H100 PCI` into `h100-pci`, so that the brand does not sway which name is suggested."""
    return "-".join(re.sub(_BRAND, "", _normalized(name)).split())


def measured_kinds(kind: str, flops: float | None, measured: Iterable[str]) -> list[str]:
    """The names among `measured` whose op times hold for a device of this kind and rate.

    Its own name comes first. Failing that, a device with a datasheet's rate takes any name of its GPU.
    """
    names, gpu = list(measured), read_gpu_name(kind)
    own = [name for name in names if fold_kind(name) == fold_kind(kind)]
    if own or gpu is None or flops != KINDS[gpu.kind].peak_flops["float32"]:
        return own
    return [name for name in names if (other := read_gpu_name(name)) and other.kind == gpu.kind]


def _normalized(name: str) -> str:
    without_marks = re.sub("[®™]", " ", name[:_LONGEST_NAME])
    text = unicodedata.normalize("NFKC", without_marks).casefold()
    return " ".join(re.sub(r"[-_,:()\[\]\u2010-\u2015]", " ", text).split()).rstrip(".")


def _family(word: str) -> str:
    return next(family for family in FAMILIES if re.fullmatch(_spellings(family), word))


def _is_near(size: float, other: float) -> bool:
    return abs(size - other) <= _SIZE_TOLERANCE * other
