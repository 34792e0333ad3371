"""Reading YAML, within limits that are checked before anything is built from it."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from laplacer.errors import LaplacerError
from laplacer.problem.files import PathLike, located, read_text

MAX_YAML_BYTES = 2**22
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 20, 1_000_000, 2**23  # all with aliases expanded
_LONGEST_NUMBER = 100  # characters; Python cannot print a huge integer, and is slow to read one
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
# YAML 1.1 reads 010 as 8 and 1:3 as 63, and would make one host of 1.1 and 1.10.
_ALTERED_NUMBER = re.compile(r"[-+]?0[\d_]+|.*:.*|\d+\.\d+0")
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_yaml(path: PathLike, max_values: int = MAX_VALUES) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    with located(path):
        return parse_yaml(text, max_values)


def parse_yaml(text: str, max_values: int = MAX_VALUES) -> Any:
    """Parse within the limits. A number that YAML would alter, such as 010, stays text for the caller."""
    try:
        _check_as_written(text, max_values)
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        for node in _distinct_nodes(root, max_values):
            if isinstance(node, yaml.MappingNode):
                _check_keys(node)
            elif isinstance(node, yaml.ScalarNode) and node.tag in _NUMBER_TAGS:
                _check_number(node)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        lines = text.rstrip().split("\n")[: error.problem_mark.line + 1 if error.problem_mark else 1]
        if odd := [number for number, line in enumerate(lines, 1) if ":\xa0" in line]:
            raise LaplacerError(
                f"line {odd[-1]}: not valid YAML: a no-break space follows a colon, as in text that was "
                "copied from a web page. Type a plain space there."
            ) from None
        raise LaplacerError(
            f"line {len(lines)}: not valid YAML: {error.problem}, at or before {lines[-1][:80]!r}. "
            "Indent with plain spaces, close every bracket, and put one space after each colon."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise LaplacerError(f"not usable YAML: {' '.join(str(error).split())}.") from None
    except (LookupError, AttributeError, TypeError):  # how PyYAML meets the likes of `!!bool maybe`
        raise LaplacerError("not usable YAML: a value does not match its `!!` tag. Remove the tag.") from None


def _check_as_written(text: str, max_values: int) -> None:
    """Check the limits on the stream of events first, since PyYAML builds its tree by unlimited recursion."""
    depth = values = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH or values > max_values:
            _refuse_size(event, max_values)


def _distinct_nodes(root: yaml.Node, max_values: int) -> Iterator[yaml.Node]:
    """Yield each node once, while counting it towards the limits as often as aliases repeat it."""
    pending, seen = [(root, 0)], set[yaml.Node]()
    values, characters = 1, 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            children, characters = [], characters + len(node.value)
        elif isinstance(node, yaml.MappingNode):
            children = [part for pair in node.value for part in pair]
        else:
            children = node.value
        values += len(children)
        if depth > MAX_DEPTH or values > max_values or characters > MAX_CHARACTERS:
            _refuse_size(node, max_values)
        pending += [(child, depth + 1) for child in reversed(children)]
        if node not in seen:
            seen.add(node)
            yield node


def _check_keys(node: yaml.MappingNode) -> None:
    names = set[str]()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in names:
                _refuse(key, f"the key {reprlib.repr(key.value)} is given twice. Drop one")
            names.add(key.value)


def _check_number(node: yaml.ScalarNode) -> None:
    if len(node.value) > _LONGEST_NUMBER:
        _refuse(node, f"{reprlib.repr(node.value)} is past the limit of {_LONGEST_NUMBER} digits")
    if _ALTERED_NUMBER.fullmatch(node.value):
        node.tag = _Loader.DEFAULT_SCALAR_TAG


def _refuse_size(place: Any, max_values: int) -> NoReturn:
    _refuse(
        place,
        f"past the limit of {MAX_DEPTH} levels, {max_values:,} values or {MAX_CHARACTERS:,} characters, "
        "with aliases expanded. Shorten the file, or repeat less of it",
    )


def _refuse(place: Any, reason: str) -> NoReturn:
    raise ValueError(f"line {place.start_mark.line + 1}: {reason}")
