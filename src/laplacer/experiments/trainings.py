"""Pretraining a method for one seed, before its cells run."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.experiments.jobs import error_report, on_threads
from laplacer.experiments.spec import Built, Method
from laplacer.placers import LpcaGat, Pretrained
from laplacer.placers.settings import check_settings
from laplacer.problem.files import Record, checksum, located, read_json, to_json, validate, write_atomic
from laplacer.rl.training_settings import TrainingSettings

POLICY, _RECORD = "policy.safetensors", "training.json"
_DESIGN = ("encoder", "components", "reading", "position_features")  # what training and testing share


class _Record(Record):
    seconds: float = 0.0  # summed over restarts, each up to its last checkpoint
    policy: str = ""  # the checksum of the finished file


@dataclass(frozen=True, eq=False)
class Training:
    label: str
    settings: TrainingSettings
    recipe: Mapping[str, Any]  # the settings as JSON values, but for the seed
    threads: int
    code: str  # fingerprint of the library's files, the encoder's and the training graphs'
    cache: str  # the name of a folder that all trainings of this version of the library can share

    @cached_property
    def key(self) -> str:
        content = json.dumps([self.code, self.recipe, self.settings.seed], sort_keys=True, default=repr)
        return hashlib.sha256(content.encode()).hexdigest()[:24]

    def __str__(self) -> str:
        return f"pretraining {self.label}, seed {self.settings.seed}"

    def policy_in(self, root: Path) -> Path:
        return root / self.key / POLICY

    def seconds_in(self, root: Path) -> float | None:
        """How long it took. None unless it has finished, and its policy is whole."""
        record = _read(root / self.key)
        return record.seconds if record.policy and record.policy == checksum(self.policy_in(root)) else None


def pretraining_of(
    method: Method, build: Callable[[Mapping[str, Any]], Built]
) -> tuple[Built, TrainingSettings]:
    """A method's placer, still without weights, and how to train them. `build` takes its settings."""
    keys, settings = dict(method.pretrain or {}), dict(method.settings)
    known = [entry.name for entry in fields(TrainingSettings)]
    for name in keys:
        if name == "seed":
            raise LaplacerError("pretrain.seed is each run's own. Leave it out, and set `seeds`.")
        if name not in known:
            raise LaplacerError(f"pretrain.{name} is no key of `laplacer train`. {suggest(name, known)}")
        if name in _DESIGN and settings.setdefault(name, keys[name]) != keys[name]:
            raise LaplacerError(f"pretrain.{name} differs from settings.{name}. Give it only once.")
    design = {name: settings.pop(name) for name in _DESIGN if name in settings}
    bare = build(settings)
    name = weights_setting(bare.value)
    if getattr(bare.value, name) not in (None, True):
        raise LaplacerError(f"`pretrain` sets {name} itself. Leave one of the two out.")
    # A placer that lacks a setting of the design reads it from the policy's file.
    shared = {name: value for name, value in design.items() if hasattr(bare.value, name)}
    placer = build(settings | shared)
    own = [name for name in _DESIGN if getattr(placer.value, name, None) is not None]
    training = TrainingSettings(**keys | design | {name: getattr(placer.value, name) for name in own})
    check_settings(training, "pretrain")
    with located("pretrain"):
        from laplacer.rl.training_checks import check_training  # this imports torch

        # An outside encoder first runs in its training, where a fault fails only its own cells.
        check_training(replace(training, encoder="none") if callable(training.encoder) else training)
    recipe = vars(training) | {name: placer.recipe.get(name) for name in own}
    del recipe["seed"]
    return Built(placer.value, {**placer.recipe, "pretrain": json.loads(to_json(recipe))}), training


def weights_setting(placer: object) -> str:
    if not isinstance(placer, Pretrained | LpcaGat):
        raise LaplacerError(
            f"{type(placer).__name__} takes no pretrained weights. "
            "Leave `pretrain` out, or use the placer pretrained or lpca_gat."
        )
    return "weights" if isinstance(placer, Pretrained) else "pretrained"


def with_weights(placer: Built, policy: Path) -> Built:
    """The placer with this policy's weights. The path stays out of the recipe, so that a folder can move."""
    return placer._replace(value=replace(placer.value, **{weights_setting(placer.value): str(policy)}))


def train(root: Path, training: Training) -> dict[str, Any]:
    """Go on from the checkpoint, if there is one. A failure is returned, as that of a cell is."""
    try:
        return {"seconds": _train(root, training)}
    except (Exception, SystemExit) as error:
        return error_report(error)


def _train(root: Path, training: Training) -> float:
    from laplacer.rl.pretraining import pretrain  # this imports torch

    folder = root / training.key
    began = time.perf_counter() - _read(folder).seconds

    def note(policy: str = "") -> float:
        record = _Record(seconds=time.perf_counter() - began, policy=policy)
        write_atomic(folder / _RECORD, to_json(record.model_dump()))
        return record.seconds

    def store(write: Callable[[Path], None]) -> None:
        write(folder)
        note()

    with on_threads(training.threads):
        pretrain(training.settings, folder, store=store, cache=root / training.cache)
    return note(checksum(folder / POLICY))


def _read(folder: Path) -> _Record:
    with suppress(LaplacerError):
        return validate(_Record, read_json(folder / _RECORD))
    return _Record()
