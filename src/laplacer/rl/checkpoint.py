"""All that a training run needs to go on, and the files that it is written to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from laplacer.errors import LaplacerError
from laplacer.problem.files import write_atomic
from laplacer.rl.curves import DECODER, HEADER, IMITATION, POLICY_GRADIENT, Curves
from laplacer.rl.cuts.network import CutNetwork
from laplacer.rl.cuts.training import imitation_optimizer
from laplacer.rl.policy_file import Design, SavedPolicy, load_policy, read_training
from laplacer.rl.training_checks import as_resumed, encoder_arguments, recorded
from laplacer.rl.training_settings import TrainingSettings
from laplacer.rl.weights import part

FILES = ("checkpoint.safetensors", "policy.safetensors", "validation.csv", "curves.csv")
_CHECKPOINT, _POLICY, _VALIDATION, _CURVES = FILES
_PREFIXES = {DECODER: "adam.", IMITATION: "cuts_adam."}  # of each optimizer's tensors


class Checkpoint:
    """The state of a training run: the checkpoint in `folder` if there is one, or else a fresh start."""

    def __init__(self, settings: TrainingSettings, folder: Path) -> None:
        self.device, path = torch.device(settings.device.lower()), folder / _CHECKPOINT
        self.outside = settings.encoder if callable(settings.encoder) else None
        design = Design.of(settings)
        policy = design.build(self.outside)
        _refuse_foreign_curves(folder / _CURVES)
        saved = SavedPolicy(policy, design.named_after(policy), {}, {})
        if path.exists():
            settings = as_resumed(settings, saved.design, read_training(path), path)
            saved = load_policy(path, self.outside)
        self.settings, self.design, self.policy = settings, saved.design, saved.policy.to(self.device)
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            DECODER: torch.optim.Adam(self.policy.parameters(), settings.learning_rate, fused=True)
        }
        self.cuts: CutNetwork | None = None
        if saved.cuts:
            self.set_cuts(saved.cuts)
        for stage, optimizer in self.optimizers.items():
            _restore(optimizer, part(saved.optimizer, _PREFIXES[stage]))
        self.curves = Curves(part(saved.optimizer, "curves."))
        self._read_progress(saved.training)

    def _read_progress(self, training: Mapping[str, Any]) -> None:
        """The defaults are what earlier versions left unsaid."""
        self.curve: list[list[Any]] = list(training.get("curve", ()))
        self.cut_curve: list[list[Any]] = list(training.get("cut_curve", ()))
        last_validated = self.curve[-1][0] if self.curve else None
        self.done: dict[str, int] = {
            DECODER: training.get("step", last_validated or 0),
            IMITATION: training.get("imitated", training["steps"]) if self.cuts else 0,
            POLICY_GRADIENT: training.get("round", 0),
        }
        self.warm_up_after: dict[str, int] = training.get("warm_up_after", {DECODER: 0, IMITATION: 0})
        if self.settings.steps > training.get("steps", 0):
            self.warm_up_after = {stage: self.done[stage] for stage in (DECODER, IMITATION)}
        # Up to this step of the decoder, an earlier version validated on problems of its own.
        self.validation_changed_after: int | None = training.get("validation_changed_after", last_validated)
        if "validation_changed_after" not in training:
            for step, ratio in self.curve:
                self.curves.add(DECODER, step, {"validation": ratio})
            for number, ratio in self.cut_curve:
                stage = POLICY_GRADIENT if number else IMITATION
                self.curves.add(stage, number or self.done[IMITATION], {"validation": ratio})

    def set_cuts(self, network: CutNetwork) -> None:
        self.cuts = network.to(self.device)
        self.optimizers[IMITATION] = imitation_optimizer(network)

    def saved_policy(self) -> SavedPolicy:
        training = recorded(self.settings, self.design) | {"curve": self.curve}
        if self.done[DECODER] > self.curve[-1][0]:  # else the curve tells it
            training["step"] = self.done[DECODER]
        if self.cuts:
            training |= {"cut_curve": self.cut_curve, "round": self.done[POLICY_GRADIENT]}
            training["imitated"] = self.done[IMITATION]
        training["warm_up_after"] = self.warm_up_after
        training["validation_changed_after"] = self.validation_changed_after
        return SavedPolicy(self.policy, self.design, training, {}, self.cuts)

    def write(self, folder: Path) -> None:
        saved = self.saved_policy()
        tensors = {f"curves.{name}": tensor for name, tensor in self.curves.tensors().items()}
        for stage, optimizer in self.optimizers.items():
            for number, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"{_PREFIXES[stage]}{number}.{slot}": tensor for slot, tensor in slots.items()}
        training = {**saved.training, "encoder_arguments": encoder_arguments(self.outside)}
        saved._replace(optimizer=tensors, training=training).save(folder / _CHECKPOINT)
        saved.save(folder / _POLICY)
        rows = "".join(f"{step},{ratio:.5f}\n" for step, ratio in self.curve)
        write_atomic(folder / _VALIDATION, "step,simulated_cost_over_heft\n" + rows)
        write_atomic(folder / _CURVES, self.curves.csv())


def _restore(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        number, slot = key.split(".")
        state.setdefault(int(number), {})[slot] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _refuse_foreign_curves(path: Path) -> None:
    """A user may well have a file of this name, and from Python no manifest guards the folder."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(HEADER)) != HEADER.encode():
                raise LaplacerError(f"{path}: laplacer did not write this. Move it, or choose another `out`.")
