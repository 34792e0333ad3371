"""Finding a cluster by preset name or in a YAML file."""

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.cluster import FORMAT, VERSION, Cluster
from laplacer.problem.files import (
    MAX_YAML_BYTES,
    PathLike,
    as_path,
    check_version,
    located,
    parse_yaml,
    read_text,
)
from laplacer.problem.hardware import PRESETS


def read_cluster(source: PathLike) -> Cluster:
    """A preset, by its name in any letter case, or a cluster file."""
    for name, preset in PRESETS.items():
        if str(source).strip().casefold() == name.casefold():
            return Cluster(**preset, name=name)
    path = as_path(source)
    if not path.suffix and not path.exists():
        raise LaplacerError(
            f"cluster {str(source)!r} is no preset and no file. {suggest(path.name, PRESETS)}"
        )
    text = read_text(path, MAX_YAML_BYTES)
    with located(path):
        data = parse_yaml(text)
        if isinstance(data, dict):  # a typed file may leave out its format and version
            data = check_version({"format": FORMAT, "version": 1} | data, FORMAT, VERSION)
        return Cluster.from_dict(data, name=path.stem)
