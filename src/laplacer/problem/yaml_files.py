"""Reading YAML, within limits that are checked before anything is built from it."""

import reprlib
from typing import Any, NoReturn

import yaml

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, located, read_text

MAX_YAML_BYTES = 2**22
MAX_DEPTH, MAX_VALUES = 20, 1_000_000
_LONGEST_NUMBER = 100  # characters; Python cannot print a huge integer, and is slow to read one
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_yaml(path: PathLike) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    with located(path):
        return parse_yaml(text)


def parse_yaml(text: str) -> Any:
    try:
        _check_as_written(text)
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _count_expanded(root, 0)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        lines = text.rstrip().split("\n")[: error.problem_mark.line + 1 if error.problem_mark else 1]
        raise LaplacerError(
            f"line {len(lines)}: not valid YAML: {error.problem}, at or before {lines[-1][:80]!r}. "
            "Indent with plain spaces, close every bracket, and put one space after each colon."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise LaplacerError(f"not usable YAML: {' '.join(str(error).split())}.") from None
    except (LookupError, AttributeError, TypeError):  # how PyYAML meets the likes of `!!bool maybe`
        raise LaplacerError("not usable YAML: a value does not match its `!!` tag. Remove the tag.") from None


def _check_as_written(text: str) -> None:
    """The parser streams, but what builds the tree recurses without a limit."""
    depth = values = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH or values > MAX_VALUES:
            _refuse_size(event)


def _count_expanded(node: yaml.Node, depth: int) -> int:
    """The values in and below `node`, with aliases expanded. Also refuses repeated keys and long numbers."""
    if isinstance(node, yaml.ScalarNode):
        if node.tag in _NUMBER_TAGS and len(node.value) > _LONGEST_NUMBER:
            _refuse(node, f"{reprlib.repr(node.value)} is past the limit of {_LONGEST_NUMBER} digits")
        return 1
    children, values = node.value, 1
    if isinstance(node, yaml.MappingNode):
        children, keys = [part for pair in node.value for part in pair], dict[str, object]()
        for pair in node.value:
            if isinstance(name := pair[0].value, str) and keys.setdefault(name, pair) is not pair:
                _refuse(pair[0], f"the key {reprlib.repr(name)} is given twice. Drop one")
    for child in children:
        if depth == MAX_DEPTH or (values := values + _count_expanded(child, depth + 1)) > MAX_VALUES:
            _refuse_size(node)
    return values


def _refuse_size(place: Any) -> NoReturn:
    _refuse(place, f"past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values, with aliases expanded")


def _refuse(place: Any, reason: str) -> NoReturn:
    raise ValueError(f"line {place.start_mark.line + 1}: {reason}")
