"""Everything that users may rely on by name, as pinned in fixtures/public_api.json.

Run this file to pin what was added. It refuses to drop a promise, unless given --force.

An entry is null for a plain name, or else a list of arguments spelled as in a signature: `seed=` is optional,
and those after `*` are keyword-only. A verb's keys and an experiment's count as keyword-only arguments.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
import tomllib
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from textwrap import dedent
from typing import get_args

import yaml
from pydantic import BaseModel

import laplacer as lp
from laplacer.cli import VERBS
from laplacer.experiments import Experiment
from laplacer.problem.hardware import PRESETS
from laplacer.sources import bundled_graphs

ROOT = Path(__file__).parents[1]
PIN = ROOT / "tests/fixtures/public_api.json"
PAGES = (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"))
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES)
OF_LAPLACER = re.sub(r"(?<![\w.])model\.\w+\.[\w.]+", "", MANUAL)  # without the paths into a user's model
# The manual hands these to users, who never import them.
HANDED_OUT = ("laplacer.search.Search.score", "laplacer.search.Search.exhausted")
OPERATORS = ("__call__", "__iter__", "__len__", "__getitem__", "__matmul__")


def arguments(thing):
    """Without `self`, and with a default's value left out: a better default breaks no program."""
    if not callable(thing):
        return None
    signature = inspect.signature(thing)
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return re.findall(r"[^(), ]+", str(inspect.Signature(bare)).replace("Ellipsis", ""))


@cache
def own_members(kind):
    """One class's methods, properties and fields, and those of its other attributes that the manual names."""
    (source,) = ast.parse(dedent(inspect.getsource(kind))).body
    names = [node.name for node in source.body if isinstance(node, ast.FunctionDef)]
    names += [node.target.id for node in source.body if isinstance(node, ast.AnnAssign)]
    names += [
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "self" and re.search(rf"\w\.{node.attr}\b", OF_LAPLACER)
    ]
    hooks = getattr(kind, "__abstractmethods__", ())
    return [name for name in names if not name.startswith("_") or name in (*OPERATORS, *hooks)]


def entries_of(name, thing):
    if not isinstance(thing, type):
        return {name: arguments(thing)}
    is_built_by_python = issubclass(thing, Exception) or getattr(thing, "_is_protocol", False)
    entries = {name: None if is_built_by_python else arguments(thing)}
    for kind in thing.__mro__:
        for member in own_members(kind) if kind.__module__.startswith("laplacer") else ():
            value = getattr(thing, member, None)
            is_method = callable(value) and not isinstance(value, type)
            entries[f"{name}.{member}"] = arguments(value) if is_method else None
    return entries


def python_names():
    """The `__all__` of the package and of those that it offers, and whatever the manual imports."""
    modules = [lp, *filter(inspect.ismodule, (getattr(lp, name) for name in dir(lp)))]
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    for module, listed in re.findall(r"^from (laplacer\.\S+) import ([\w, ]+)", MANUAL, re.M):
        names |= {f"{module}.{name.strip()}" for name in listed.split(",")}
    return [*names, *HANDED_OUT]


def verb_keys(config, prefix=""):
    for key in fields(config):
        if is_dataclass(key.default_factory):
            yield from verb_keys(key.default_factory, f"{prefix}{key.name}.")
        else:
            yield prefix + key.name + "=" * (key.metadata.get("choice", key.default) != "???")


def file_keys(name, annotation):
    """An entry for each record that is nested in a type."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return {key: keys for inner in get_args(annotation) for key, keys in file_keys(name, inner).items()}
    entries = {name: ["*"]}
    for key, field in annotation.model_fields.items():
        entries[name].append((field.alias or key) + "=" * (not field.is_required()))
        entries |= file_keys(f"{name}.{key}", field.annotation)
    return entries


@cache
def current():
    api = file_keys("experiment file", Experiment)
    for verb in VERBS:
        api[f"laplacer {verb}"] = ["*", *verb_keys(import_module(f"laplacer.cli.{verb}").Config)]
    for option in ROOT.glob("configs/*/*.yaml"):
        api[f"{option.parent.name}={option.stem}"] = None
        if target := yaml.safe_load(option.read_text("utf-8")).get("_target_"):  # saved configs name it
            api[target] = arguments(pkgutil.resolve_name(target))
    for name in python_names():
        api |= entries_of(name, pkgutil.resolve_name(name))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    choices = {"graph": bundled_graphs(), "cluster": PRESETS, "extra": extras}
    api |= {f"{key}={name}": None for key, names in choices.items() for name in names}
    return dict(sorted(api.items()))


def pinned():
    return json.loads(PIN.read_text("utf-8"))


def broken_calls(promised, now):
    """Why a call that the `promised` arguments allowed fails with those of `now`."""
    if promised is None:
        return []
    if now is None:
        return ["can no longer be called"]
    (old_places, old_names), (places, names) = ways_to_pass(promised), ways_to_pass(now)
    reasons = [f"lost {name}" for name in old_names if name not in names]
    reasons += [f"moved {name}" for at, name in enumerate(old_places) if places[at : at + 1] != [name]]
    required = [one for one in now if not one.endswith("=") and one[0] not in "*/"]
    return reasons + [f"now requires {name}" for name in required if name not in promised]


def ways_to_pass(spelled):
    """The arguments that go by position, in order, and those that go by name. `*args` is just `*`."""
    names = [re.sub(r"=$|(?<=\*)\w+", "", one) for one in spelled if one != "/"]
    end = next((at for at, name in enumerate(names) if name.startswith("*")), len(names))
    takes_more = any(re.match(r"\*\w", one) for one in spelled)
    by_name = names[spelled.index("/") if "/" in spelled else 0 :]
    return names[: end + takes_more], [name for name in by_name if name != "*"]


def broken_promises(promised, now):
    return [
        f"{name} {reason}"
        for name, spelled in promised.items()
        for reason in (broken_calls(spelled, now[name]) if name in now else ["is gone"])
    ]


if __name__ == "__main__":
    if sys.argv[1:] != ["--force"] and (broken := broken_promises(pinned(), current())):
        sys.exit("\n  ".join(["Not pinned, since this breaks users' programs:", *broken]))
    lines = [f" {json.dumps(name)}: {json.dumps(spelled)}" for name, spelled in current().items()]
    PIN.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    print(f"Pinned {len(lines)} names.")
