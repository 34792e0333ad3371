"""Torch's and Hydra's private names stand in one file each, which refuses a version that lacks one."""

import ast
import re
import runpy
import sys
from pathlib import Path

import hydra
import omegaconf
import pytest
import torch

import laplacer as lp
from laplacer.cli import hydra_internals
from laplacer.sources.tracing import torch_internals

SOURCE = Path(lp.__file__).parent
HOMES = {torch_internals: ("torch",), hydra_internals: ("hydra", "omegaconf")}
# Objects whose private members could be reached without naming the library.
OBJECTS = {
    torch_internals: (torch.Tensor, torch.nn.Module(), torch.ops.aten.add.Tensor),
    hydra_internals: (
        omegaconf.DictConfig,
        hydra_internals.ConfigLoaderImpl,
        hydra.plugins.config_source.ConfigSource,
    ),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def private_uses(source, libraries, members):
    """Private names that are imported from the libraries or reached through them, and any of `members`."""
    nodes, roots, found = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] in libraries:
                roots.add(alias.asname or alias.name.partition(".")[0])
                found.update(filter(is_private, path))
    # What a file reads of `self` is its own, and a piece of an f-string is no name.
    members = members - set(re.findall(r"(?:\bself\.|})(\w+)", source))
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node).partition(".")[0] in roots or node.attr in members:
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in members:
            found.add(node.value)
    return found


@pytest.mark.parametrize("home", HOMES, ids=["torch", "hydra"])
def test_only_one_file_uses_a_librarys_private_names(home):
    members = {name for one in OBJECTS[home] for name in dir(one) if is_private(name)}
    uses = {
        path.relative_to(SOURCE): found
        for path in SOURCE.rglob("*.py")
        if (found := private_uses(path.read_text("utf-8"), HOMES[home], members))
    }
    assert uses.pop(Path(home.__file__).relative_to(SOURCE))
    if home is torch_internals:  # the engines' names are apart, since they take long to import
        assert uses.pop(Path("runtime/engines/torch_internals.py"))
    assert uses == {}, f"Move these to {home.__name__}"


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils import _pytree as pytree", {"_pytree"}),
        ("from torch import nn as layers\nlayers.functional._pad", {"_pad"}),
        ("tensor._version", {"_version"}),
        ("getattr(tensor, '_version')", {"_version"}),
        ("import torch\ntorch.__version__, self._version, row._replace", set()),
    ],
)
def test_each_way_to_a_private_name_is_seen(source, names):
    assert private_uses(source, ["torch"], {"_version"}) == names


@pytest.mark.parametrize(
    ("home", "library", "name"),
    [
        (torch_internals, torch, "torch.utils._python_dispatch._disable_current_modes"),
        (torch_internals, torch, "torch.compiler._is_exporting_flag"),
        (hydra_internals, hydra, "hydra._internal.utils.get_args_parser"),
        (
            hydra_internals,
            hydra,
            "hydra._internal.config_loader_impl.ConfigLoaderImpl._compose_config_from_defaults_list",
        ),
    ],
)
def test_an_untried_version_is_refused_only_if_it_lacks_a_name(home, library, name, monkeypatch):
    monkeypatch.setattr(library, "__version__", "9.0.0")
    runpy.run_path(home.__file__)
    monkeypatch.delattr(name)
    with pytest.raises(lp.LaplacerError, match=rf"9\.0\.0 lacks .*{name.split('.')[-1]}.* tried with \S+ \d"):
        runpy.run_path(home.__file__)


def test_a_module_that_has_moved_is_refused_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils._sympy.interp", None)
    with pytest.raises(lp.LaplacerError, match=r"torch\.utils\._sympy\.interp"):
        runpy.run_path(torch_internals.__file__)
