"""A cluster from a preset's name, or from a file's content."""

from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.cluster import FORMAT, VERSION, Cluster
from laplacer.problem.files import PathLike, as_path, check_version
from laplacer.problem.hardware import PRESETS


def preset_unless_file(source: PathLike) -> Cluster | None:
    """`None` if `source` is meant as a file's name."""
    for name, preset in PRESETS.items():
        if str(source).strip().casefold() == name.casefold():
            return Cluster(**preset, name=name)
    if (path := as_path(source)).suffix or path.exists():
        return None
    raise LaplacerError(f"cluster {str(source)!r} is no preset and no file. {suggest(path.name, PRESETS)}")


def cluster_from_dict(data: Any, name: str) -> Cluster:
    """The cluster in a file's parsed content, which may leave out its format and version."""
    if not isinstance(data, dict):
        raise LaplacerError("expected `key: value` entries, such as `devices: [{count: 4, kind: A100}]`.")
    return Cluster.from_dict(check_version({"format": FORMAT, "version": 1} | data, FORMAT, VERSION), name)
