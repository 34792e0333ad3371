"""What is refused before a training starts: bad settings, and those that its checkpoint rules out."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from laplacer.errors import LaplacerError, suggest
from laplacer.rl.curriculum import training_graph
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import MAX_POLICY_BYTES, Design
from laplacer.rl.training_settings import ALL_FAMILIES, TrainingSettings, validation_size
from laplacer.rl.weights import weights_of
from laplacer.sources.generators import FAMILIES

_MAY_CHANGE_ON_RESUME = ("device", "checkpoint_every", "steps")
_COPIES = 6  # of an encoder in a checkpoint: two networks, each with Adam's two moments


def check_training(settings: TrainingSettings) -> None:
    least: dict[str, float] = dict.fromkeys(("steps", "problems_per_step", "problems", "checkpoint_every"), 1)
    least |= {} if settings.validation_problems is None else {"validation_problems": 1}
    for name, lowest in (least | {"samples": 2, "seed": 0, "learning_rate": 1e-12}).items():
        value, is_whole = getattr(settings, name), isinstance(lowest, int)
        if not (isinstance(value, Integral if is_whole else Real) and lowest <= float(value) < 2**31):
            raise LaplacerError(f"{name} = {value!r}. Give a {'whole ' * is_whole}number from {lowest}.")
    for family in set(settings.families) - set(ALL_FAMILIES):
        raise LaplacerError(f"there is no graph family {family!r}. {suggest(family, ALL_FAMILIES)}")
    if not (settings.families or settings.graphs):
        raise LaplacerError("families and graphs are both empty. Give something to train on.")
    for source in settings.graphs:
        training_graph(source)  # so that a bad one is refused now, and not when it is first drawn
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    devices += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if settings.device.lower() not in devices:
        raise LaplacerError(
            f"this machine has no device {settings.device!r}. Choose from: {', '.join(devices)}."
        )
    with isolated_torch(0):
        _check_savable(Design.of(settings).build(settings.encoder if callable(settings.encoder) else None))


def _check_savable(policy: nn.Module) -> None:
    size = sum(tensor.nbytes for tensor in weights_of(policy).values())
    if size > (most := MAX_POLICY_BYTES // (_COPIES + 1)):
        raise LaplacerError(
            f"the encoder's weights take {size / 2**20:.0f} MiB, and a checkpoint has room for "
            f"{most // 2**20} MiB. Make it smaller."
        )


def check_callback(callback: Any) -> None:
    try:
        with suppress(ValueError):  # written in C, with no signature on record
            inspect.signature(callback).bind("stage", "step", "figures")
    except TypeError:
        raise LaplacerError(
            f"callback = {callback!r} cannot be called as callback(stage, step, figures). "
            "Give a function of those, or an object whose __call__ takes them."
        ) from None


def recorded(settings: TrainingSettings, design: Design) -> dict[str, Any]:
    """The settings as a policy file holds them."""
    encoder = f"outside: {design.outside_encoder}" if design.outside_encoder else design.encoder
    return vars(settings) | {"encoder": encoder, "validation_problems": validation_size(settings)}


def encoder_arguments(encoder: Any) -> dict[str, str]:
    """An outside encoder's plain arguments. Some, such as its dropout, leave no trace in its weights."""
    if callable(encoder) and not isinstance(encoder, nn.Module):
        with suppress(ValueError):
            return {
                name: repr(one.default)
                for name, one in inspect.signature(encoder).parameters.items()
                if isinstance(one.default, int | float | str | None)
            }
    return {}


def as_resumed(
    settings: TrainingSettings, design: Design, training: Mapping[str, Any], checkpoint: Path
) -> TrainingSettings:
    """`training` is the checkpoint's record. Settings that were left open are taken from it."""
    if settings.validation_problems is None:
        settings = replace(settings, validation_problems=training.get("validation_problems"))
    if tuple(settings.families) == ALL_FAMILIES and training.get("families") == list(FAMILIES):
        settings = replace(settings, families=tuple(FAMILIES))  # the default that version 1 had
    given = json.loads(json.dumps(recorded(settings, design)))
    pairs = [
        (name, repr(training.get(name)), repr(given[name]))
        for name in given
        if given[name] != training.get(name)
    ]
    before, now = training.get("encoder_arguments", {}), encoder_arguments(settings.encoder)
    pairs += [
        (f"encoder.{name}", before[name], now[name])
        for name in now
        if before.get(name, now[name]) != now[name]
    ]
    for name, old, new in pairs:
        if name not in _MAY_CHANGE_ON_RESUME:
            raise LaplacerError(
                f"{checkpoint} was trained with {name} = {old}, not {new}. "
                "Give the same settings to resume, or another `out`."
            )
    if settings.steps < (steps := training.get("steps", 0)):
        raise LaplacerError(
            f"{checkpoint} is of a run with steps = {steps}, which cannot be shortened to {settings.steps}. "
            f"Give {steps} to resume it, more to extend it, or another `out`."
        )
    return settings
