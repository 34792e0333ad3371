"""From `gpu=`, or a name that nvidia-smi prints, to a cluster file's device entry."""

from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.kinds import read_gpu_name, suggest_kind


def device_entry(name: str) -> dict[str, Any]:
    """A size in the name, as in `V100-32GB`, is its memory."""
    if (gpu := read_gpu_name(name)) is None:
        raise LaplacerError(
            f"the GPU kind {name[:80]!r} is not known. {suggest_kind(name)} For another GPU, give gpu= the "
            "nearest known kind with your GPU's memory, as in gpu=A100-48GB."
        )
    return gpu.device_entry()
