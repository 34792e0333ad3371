"""Training one policy over many graphs and clusters: the decoder's network, and then the cut network."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from laplacer.errors import LaplacerError, suggest
from laplacer.interrupts import interrupts_deferred
from laplacer.problem.files import PathLike, as_path, write_atomic
from laplacer.rl.curriculum import TRAINING, VALIDATION, Curriculum, training_graph
from laplacer.rl.cuts import training as cut_training
from laplacer.rl.cuts.network import CutNetwork
from laplacer.rl.cuts.training import Progress
from laplacer.rl.decoder_training import add_gradient, against_heft, as_decoded
from laplacer.rl.instance import Instance
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import Design, SavedPolicy, load_policy, read_training
from laplacer.rl.training_settings import ALL_FAMILIES, TrainingSettings, validation_size
from laplacer.rl.weights import weights_of
from laplacer.sources.generators import FAMILIES

FILES = _CHECKPOINT, _POLICY, _CURVE = "checkpoint.safetensors", "policy.safetensors", "validation.csv"
CACHE = "training-cache"
DECODER = "the decoder"  # the first stage
_STEP, _CONTRACTION, _IMITATION, _ROUND = range(2, 6)  # streams of random numbers, beside the curriculum's
_MAY_CHANGE_ON_RESUME = ("device", "checkpoint_every")
_WARM_UP_STEPS, _STEPS_PER_ROUND = 50, 250
Store = Callable[[Callable[[Path], None]], None]


def pretrain(
    settings: TrainingSettings,
    out: PathLike,
    progress: Progress = lambda stage, done, total: None,
    store: Store | None = None,
    *,
    cache: PathLike | None = None,
) -> SavedPolicy:
    """Write `checkpoint.safetensors`, `policy.safetensors` and `validation.csv` to `out`.

    Random numbers depend on a step's or a round's number alone, so on a CPU a run that resumes from the
    checkpoint in `out` ends with the same weights as one that never stopped. Ctrl-C saves the last
    whole step. `store`, if given, is handed a function that writes the files to a folder of its choice.
    """
    with isolated_torch(settings.seed):
        run = _Run(settings, as_path(out), progress, store, cache)
        run.train_decoder()
        run.train_cuts()
        return run.save()


class _Run:
    """All that a checkpoint holds, and the stages that change it."""

    def __init__(
        self,
        settings: TrainingSettings,
        folder: Path,
        progress: Progress,
        store: Store | None,
        cache: PathLike | None,
    ) -> None:
        self.design, self.device = check_training(settings)
        self.outside = settings.encoder if callable(settings.encoder) else None
        fresh = self.design.build(self.outside)
        weights_of(fresh)
        self.design, checkpoint = self.design.named_after(fresh), folder / _CHECKPOINT
        if checkpoint.exists():
            settings = _as_resumed(settings, self.design, checkpoint)
        saved = load_policy(checkpoint, self.outside) if checkpoint.exists() else None
        self.settings, self.progress = settings, progress
        self.curriculum = Curriculum(settings, folder / CACHE if cache is None else as_path(cache))
        self.store: Store = store or (lambda write: write(folder))
        self.policy = (saved.policy if saved else fresh).to(self.device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), settings.learning_rate, fused=True)
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in saved.optimizer.items() if saved else ():
            _, number, slot = key.split(".")
            state.setdefault(int(number), {})[slot] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        training = saved.training if saved else {}
        self.curve: list[list[Any]] = list(training.get("curve", ()))
        self.step: int = training.get("step", self.curve[-1][0] if self.curve else 0)
        self.cuts: CutNetwork | None = saved.cuts.to(self.device) if saved and saved.cuts else None
        self.cut_curve: list[list[Any]] = list(training.get("cut_curve", ()))
        self.round: int = training.get("round", 0)

    def rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng((self.settings.seed, *stream))

    def save(self) -> SavedPolicy:
        training = {**_recorded(self.settings, self.design), "curve": self.curve}
        training |= {"step": self.step} if self.step > self.curve[-1][0] else {}  # else the curve tells it
        training |= {"cut_curve": self.cut_curve, "round": self.round} if self.cuts else {}
        saved = SavedPolicy(self.policy, self.design, training, {}, self.cuts)
        with interrupts_deferred():
            self.store(partial(_write, saved, self.optimizer))
        return saved

    def train_decoder(self) -> None:
        settings = self.settings

        @lru_cache(None)
        def problem(stream: int, number: int) -> Instance:
            model = self.curriculum.problem(stream, number)
            instance = self.design.prepare(as_decoded(model, self.rng(_CONTRACTION, stream, number)))
            instance.data.to(self.device)
            return instance

        def validate_if_due() -> None:
            is_due = self.step % settings.checkpoint_every == 0 or self.step == settings.steps
            if not self.curve or (is_due and self.step > self.curve[-1][0]):
                problems = [problem(VALIDATION, number) for number in range(validation_size(settings))]
                self.curve.append([self.step, against_heft(self.policy, problems)])
                if self.step:
                    self.save()

        validate_if_due()  # an earlier run may have been stopped while it validated
        for step in range(self.step + 1, settings.steps + 1):
            try:
                rng = self.rng(_STEP, step)
                self.optimizer.param_groups[0]["lr"] = _learning_rate(settings, step)
                self.optimizer.zero_grad()
                for number in rng.integers(settings.problems, size=settings.problems_per_step).tolist():
                    add_gradient(self.policy, problem(TRAINING, number), settings.samples, rng)
                torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
                with interrupts_deferred():  # half an update could not be resumed from
                    self.optimizer.step()
                    self.step = step
                validate_if_due()
            except KeyboardInterrupt:
                if self.step > self.curve[-1][0]:
                    self.save()
                raise
            self.progress(DECODER, step, settings.steps)

    def train_cuts(self) -> None:
        """The long searches are kept as they end, and the network after imitation and after each round."""
        settings, rounds = self.settings, self.settings.steps // _STEPS_PER_ROUND
        if self.cuts is None:
            self.cuts = self._imitated()
            self.save()
        self._validate_cuts(self.cuts, 0)
        for number in range(self.round + 1, rounds + 1):
            rng = self.rng(_ROUND, number)
            drawn = rng.integers(settings.problems, size=cut_training.PAIRS_PER_ROUND).tolist()
            models = [self.curriculum.problem(TRAINING, one) for one in drawn]
            self.cuts.tilt, self.round = cut_training.improved_tilt(self.cuts, models, number, rng), number
            self.save()
            self.progress("policy gradient", number, rounds)
        self._validate_cuts(self.cuts, rounds)

    def _imitated(self) -> CutNetwork:
        settings, searched = self.settings, cut_training.search_problems(self.curriculum, self.progress)
        torch.default_generator.manual_seed(settings.seed)
        network = self.design.build_cuts(self.outside).to(self.device)

        def learning_rate(step: int) -> float:
            self.progress("imitation", step, settings.steps)
            return _learning_rate(settings, step)

        rates, examples = (
            map(learning_rate, range(1, settings.steps + 1)),
            cut_training.examples_for(network, searched),
        )
        cut_training.imitate(network, examples, rates, settings.problems_per_step, self.rng(_IMITATION))
        return network

    def _validate_cuts(self, network: CutNetwork, after_round: int) -> None:
        if self.round == after_round and after_round not in dict(self.cut_curve):
            count = min(validation_size(self.settings), self.settings.problems)
            models = [self.curriculum.problem(VALIDATION, number) for number in range(count)]
            self.cut_curve.append([after_round, cut_training.against_traffic(network, models)])
            self.save()


def _learning_rate(settings: TrainingSettings, step: int) -> float:
    decay = (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2
    return settings.learning_rate * decay * min(1, step / _WARM_UP_STEPS)


def check_training(settings: TrainingSettings) -> tuple[Design, torch.device]:
    least = dict.fromkeys(("steps", "problems_per_step", "problems", "checkpoint_every"), 1)
    for name, lowest in (least | {"samples": 2, "seed": 0, "learning_rate": 1e-12}).items():
        if not lowest <= getattr(settings, name) < 2**31:
            raise LaplacerError(f"{name} = {getattr(settings, name)}. Give a number from {lowest}.")
    if validation_size(settings) < 1:
        raise LaplacerError(f"validation_problems = {settings.validation_problems}. Give a number from 1.")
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
    design = Design.of(settings)
    return design, torch.device(settings.device.lower())


def _recorded(settings: TrainingSettings, design: Design) -> dict[str, Any]:
    encoder = f"outside: {design.outside_encoder}" if design.outside_encoder else design.encoder
    return vars(settings) | {"encoder": encoder, "validation_problems": validation_size(settings)}


def _as_resumed(settings: TrainingSettings, design: Design, checkpoint: Path) -> TrainingSettings:
    training = read_training(checkpoint)
    if settings.validation_problems is None:
        settings = replace(settings, validation_problems=training.get("validation_problems"))
    if tuple(settings.families) == ALL_FAMILIES and training.get("families") == list(FAMILIES):
        settings = replace(settings, families=tuple(FAMILIES))  # the default that version 1 had
    for name, value in json.loads(json.dumps(_recorded(settings, design))).items():
        if name not in _MAY_CHANGE_ON_RESUME and training.get(name) != value:
            raise LaplacerError(
                f"{checkpoint} was trained with {name} = {training.get(name)!r}, not {value!r}. "
                "Give the same settings to resume, or another `out`."
            )
    return settings


def _write(saved: SavedPolicy, optimizer: torch.optim.Adam, folder: Path) -> None:
    state = optimizer.state_dict()["state"]
    slots = {
        f"adam.{number}.{slot}": tensor for number, entry in state.items() for slot, tensor in entry.items()
    }
    saved._replace(optimizer=slots).save(folder / _CHECKPOINT)
    saved.save(folder / _POLICY)
    rows = "".join(f"{step},{ratio:.5f}\n" for step, ratio in saved.training["curve"])
    write_atomic(folder / _CURVE, "step,simulated_cost_over_heft\n" + rows)
