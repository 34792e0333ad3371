"""The precision that a plan assumes, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from laplacer.errors import escape_controls
from laplacer.problem.hardware import BEFORE_AMPERE, KINDS
from laplacer.problem.kinds import read_gpu_name

_TF32 = {None: "TF32 for convolutions only", True: "TF32", False: "no TF32"}


def precision_lines(info: Mapping[str, Any], kinds: Sequence[str]) -> list[str]:
    """For the summary. `info` is the graph's, which may hold anything."""
    dtype, autocast, named = (info.get(key) for key in ("dtype", "autocast", "config_dtype"))
    tf32 = info["tf32"] if isinstance(info.get("tf32"), bool) else None
    parts = [f"{dtype} weights"] if dtype else []
    if autocast:
        parts.append(f"{autocast} autocast" + " by the CPU's rules" * (info.get("autocast_rules") == "cpu"))
    if tf32 is not None or (dtype == "float32" and not autocast and "profile" not in info):
        parts.append(_TF32[tf32])
    parts += ["compiled"] * bool(info.get("compiled"))
    lines = [", ".join(parts)] if parts else []
    if dtype == "float32" and named and named != dtype:
        lines.append(f"float32 is the default, though the config names {named}: dtype=auto takes that")
    if (autocast or dtype) == "bfloat16" and (older := sorted(filter(_lacks_bfloat16, set(kinds)))):
        lines.append(f"{', '.join(older)}: no bfloat16 units, so products run at float32's rate. Try float16")
        lines.append("there, attention in bfloat16 is not fused, and needs more memory than is counted")
    if info.get("grouped_heads_without_flash"):
        lines.append("grouped-query attention is fused as under `apply`; plain PyTorch may need more memory")
    return [
        f"  {'' if index else 'precision':<13}{escape_controls(line)}" for index, line in enumerate(lines)
    ]


def _lacks_bfloat16(kind: str) -> bool:
    gpu = read_gpu_name(kind)
    return gpu is not None and KINDS[gpu.kind].architecture in BEFORE_AMPERE
