"""Reading the attributes of a networkx graph, so that none is dropped without a word."""

import json
import re
import reprlib
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from numbers import Real
from typing import Any

from laplacer.errors import LaplacerError
from laplacer.problem.graph_data import AMOUNT_COLUMNS
from laplacer.problem.graph_rows import OP_COLUMNS

GRAPH_ATTRIBUTES = ("name", "batch_size", "info", "pinned", "barred")
_NODE_AMOUNTS = ("seconds", "kind_seconds", "output_bytes", *AMOUNT_COLUMNS)
_READ = {
    "graph": {*GRAPH_ATTRIBUTES, "node_default", "edge_default"},
    "node": {*OP_COLUMNS, *_NODE_AMOUNTS},
    "edge": {"bytes", "outputs"},
}
# Graph files and drawing programs add these, and no plan depends on them.
_COSMETIC = {"id", "key", "name", "label", "description", "pos", "x", "y", "color", "style", "shape", "mode"}
# GraphML holds only numbers and text, so these may come as JSON.
_NESTED = {"info", "pinned", "barred", "batch_size", "seconds", "kind_seconds", "output_bytes", "outputs"}


class Attributes:
    """Reads the attributes of one graph, and collects the names of those that mean nothing here."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        # `read_graphml` keeps a key's default with the graph, and leaves it off the nodes and edges.
        self._defaults = {kind: facts.get(f"{kind}_default") or {} for kind in ("node", "edge")}
        self._unread: dict[tuple[str, Any], str] = {}

    def read(self, kind: str, place: str, given: Mapping[Any, Any]) -> dict[Any, Any]:
        attributes = {**self._defaults.get(kind, {}), **given}
        for key, value in attributes.items():
            if key in _NESTED and isinstance(value, str) and value.startswith(("[", "{", "null")):
                with suppress(ValueError, RecursionError):  # the check of that attribute refuses it
                    attributes[key] = json.loads(value)
            if key in _READ[kind] or key in _COSMETIC or (kind, key) in self._unread:
                continue
            absent = _absent_amounts(attributes) if kind == "node" else []
            if _is_amount(value) and (near := get_close_matches(str(key).casefold(), absent, cutoff=0.8)):
                raise LaplacerError(f"{place} has the attribute {key!r}. Did you mean {near[0]!r}?")
            repeats_the_size = kind == "edge" and isinstance(value, Real) and value == attributes.get("bytes")
            if not repeats_the_size:
                self._unread[kind, key] = f"{key} = {reprlib.repr(value)} on {place}"
        return attributes

    def warn_of_unread(self) -> None:
        if self._unread:
            kinds = dict.fromkeys(kind for kind, _ in self._unread)
            known = "; ".join(f"{kind}: {_listed(_READ[kind])}" for kind in kinds)
            warnings.warn(
                f"from_networkx ignores {', '.join(list(self._unread.values())[:8])}. If they matter, rename "
                f"them to what it reads ({known}), or else delete them.",
                stacklevel=4,
            )


def possible_size(edge: Mapping[Any, Any]) -> Any:
    """The key of an edge's number that may be its size under another name, or `None`."""
    keys = (key for key, value in edge.items() if key not in _READ["edge"] | _COSMETIC and _is_amount(value))
    # networkx's own converters give each edge of an unweighted graph a weight of 1.
    return next((key for key in keys if not (key == "weight" and edge[key] == 1)), None)


def _absent_amounts(node: Mapping[Any, Any]) -> list[str]:
    """The amounts that a node lacks and a plan would use. With a measured time, it needs no FLOPs."""
    needless = ("flops", "bytes_moved") if isinstance(node.get("seconds"), Real) else ()
    return [name for name in _NODE_AMOUNTS if name not in node and name not in needless]


def _is_amount(value: Any) -> bool:
    """Whether this is a number, or holds some: `5e9`, `"5 GB"` or `[1, 2]`."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_amount, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str):
        return re.match(r'[\s"\[]*\d', value) is not None
    return isinstance(value, Real) and not isinstance(value, bool)


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(name for name in names if not name.endswith("_default")))
