"""Training one policy over many graphs and clusters: the decoder's network, and then the cut network."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from laplacer.interrupts import interrupts_deferred
from laplacer.problem.files import PathLike, as_path
from laplacer.rl.checkpoint import Checkpoint
from laplacer.rl.curriculum import TRAINING, VALIDATION, Curriculum
from laplacer.rl.curves import DECODER, IMITATION, POLICY_GRADIENT, Figures, mean_of
from laplacer.rl.cuts import training as cut_training
from laplacer.rl.cuts.network import CutNetwork
from laplacer.rl.cuts.training import Progress
from laplacer.rl.decoder_training import add_gradient, against_heft, as_decoded
from laplacer.rl.instance import Instance
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import SavedPolicy
from laplacer.rl.tensorboard_log import Log, tensorboard_log
from laplacer.rl.training_checks import check_callback, check_training
from laplacer.rl.training_settings import TrainingSettings, validation_size
from laplacer.rl.weights import buffers_of

CACHE, TENSORBOARD = "training-cache", "tensorboard"
# Streams of random numbers, beside the curriculum's.
_STEP, _CONTRACTION, _IMITATION, _ROUND, _TORCH = range(2, 7)
_WARM_UP_STEPS, _STEPS_PER_ROUND = 50, 250
_SAVE_SECONDS = 15  # so that the curves can be watched
Store = Callable[[Callable[[Path], None]], None]
Callback = Callable[[str, int, Figures], object]


def pretrain(
    settings: TrainingSettings,
    out: PathLike,
    progress: Progress = lambda stage, done, total: None,
    store: Store | None = None,
    *,
    cache: PathLike | None = None,
    callback: Callback | None = None,
    tensorboard: bool = False,
) -> SavedPolicy:
    """Train a policy, and write it to `out` with a checkpoint and its curves. See docs/training.md.

    It goes on from the checkpoint in `out`, also with a larger `settings.steps`. Random numbers depend on
    a step's number alone, so on a CPU a run that resumes ends with the same weights as one that never
    stopped. Ctrl-C saves the last whole step.

    `callback(stage, step, figures)` is called after each step, and stops the run by returning True.
    `cache` is a folder for traces and long searches, which runs may share, also at the same time.
    `store`, if given, is handed a function that writes the files to a folder of its choice.
    """
    folder = as_path(out)
    check_training(settings)
    if callback is not None:
        check_callback(callback)
    with isolated_torch(settings.seed), ExitStack() as stack:
        state = Checkpoint(settings, folder)
        curriculum = Curriculum(state.settings, folder / CACHE if cache is None else as_path(cache))
        log = (
            stack.enter_context(tensorboard_log(folder / TENSORBOARD, state.curves)) if tensorboard else None
        )
        run = _Run(state, curriculum, progress, store or (lambda write: write(folder)), callback, log)
        try:
            run.train()
        except _StoppedError:
            pass
        except KeyboardInterrupt:
            run.save_if_changed()
            raise
        run.save()
        return state.saved_policy()


def learning_rate(settings: TrainingSettings, step: int, warm_up_after: int) -> float:
    """A cosine over all steps. It is eased into at the start, and where a run was extended."""
    decay = (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2
    return settings.learning_rate * decay * min(1, (step - warm_up_after) / _WARM_UP_STEPS)


class _StoppedError(Exception):
    """The callback asked for it."""


class _Run:
    """The stages that change a checkpoint."""

    def __init__(
        self,
        state: Checkpoint,
        curriculum: Curriculum,
        progress: Progress,
        store: Store,
        callback: Callback | None,
        log: Log | None,
    ) -> None:
        self.state, self.settings, self.curriculum = state, state.settings, curriculum
        self.progress, self.store, self.callback, self.log = progress, store, callback, log
        steps, every = self.settings.steps, self.settings.checkpoint_every
        self.last = {DECODER: steps, IMITATION: steps, POLICY_GRADIENT: steps // _STEPS_PER_ROUND}
        self.every = {DECODER: every, IMITATION: every, POLICY_GRADIENT: max(every // _STEPS_PER_ROUND, 1)}
        self.is_changed, self.saved_at = False, time.monotonic()
        self.instance = cache(self._instance)

    def train(self) -> None:
        state = self.state
        self._warn_of_other_validation()
        self._run_stage(DECODER, self._decoder_step)
        examples = self._examples() if state.done[IMITATION] < self.settings.steps else []
        self._run_stage(IMITATION, self._imitation_steps(examples))
        self._run_stage(POLICY_GRADIENT, self._round)

    def _run_stage(self, stage: str, take_step: Callable[[int], None]) -> None:
        done = self.state.done[stage]
        if self._validate_if_due(stage, done):  # at the start, or a run was stopped while it validated
            self._call_back(stage, done)
        for step in range(done + 1, self.last[stage] + 1):
            self._seed_torch(stage, step)
            take_step(step)
            self._validate_if_due(stage, step)
            if time.monotonic() - self.saved_at > _SAVE_SECONDS:
                self.save()
            self._call_back(stage, step)
            self.progress(stage, step, self.last[stage])

    def _decoder_step(self, step: int) -> None:
        settings, policy, rng = self.settings, self.state.policy, self._rng(_STEP, step)

        def add_gradients() -> list[Figures]:
            drawn = rng.integers(settings.problems, size=settings.problems_per_step).tolist()
            return [
                add_gradient(policy, self.instance(TRAINING, one), settings.samples, rng) for one in drawn
            ]

        self._update(DECODER, step, policy, add_gradients)

    def _examples(self) -> list[cut_training.Example]:
        searched, state = cut_training.search_problems(self.curriculum, self.progress), self.state
        torch.default_generator.manual_seed(self.settings.seed)
        if state.cuts is None:
            state.set_cuts(state.design.build_cuts(state.outside))
        return cut_training.examples_for(self.cuts, searched)

    def _imitation_steps(self, examples: list[cut_training.Example]) -> Callable[[int], None]:
        batch = partial(
            cut_training.draw_batch, examples, self.settings.problems_per_step, self._rng(_IMITATION)
        )
        for _ in range(self.state.done[IMITATION]):
            list(batch())  # its draws are one stream, so those of earlier steps are made again

        def add_gradients() -> list[Figures]:
            return [cut_training.add_imitation_gradient(self.cuts, example) for example in batch()]

        return lambda step: self._update(IMITATION, step, self.cuts, add_gradients)

    def _round(self, number: int) -> None:
        rng = self._rng(_ROUND, number)
        drawn = rng.integers(self.settings.problems, size=cut_training.PAIRS_PER_ROUND).tolist()
        models = [self.curriculum.problem(TRAINING, one) for one in drawn]
        tilt, figures = cut_training.improved_tilt(self.cuts, models, number, rng)
        with interrupts_deferred():
            self.cuts.tilt = tilt
            self._record(POLICY_GRADIENT, number, figures)

    def _update(
        self, stage: str, step: int, network: nn.Module, add_gradients: Callable[[], list[Figures]]
    ) -> None:
        """One step of the optimizer, whole or not at all: half of one could not be resumed from."""
        optimizer, rate = (
            self.state.optimizers[stage],
            learning_rate(self.settings, step, self.state.warm_up_after[stage]),
        )
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        before = [buffer.clone() for buffer in buffers_of(network)]
        try:
            figures = mean_of(add_gradients()) | {"learning_rate": rate}
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            with interrupts_deferred():
                optimizer.step()
                self._record(stage, step, figures)
        except KeyboardInterrupt:
            if self.state.done[stage] < step:  # BatchNorm's statistics move in the forward pass
                for buffer, value in zip(buffers_of(network), before, strict=False):
                    buffer.copy_(value)
            raise

    def _validate_if_due(self, stage: str, step: int) -> bool:
        state, is_last = self.state, step == self.last[stage]
        is_due = (is_last or step % self.every[stage] == 0) and (step > 0 or stage == DECODER)
        if not is_due or "validation" in state.curves.at(stage, step):
            return False
        self._seed_torch(stage, 0)
        numbers = range(validation_size(self.settings))
        if stage == DECODER:
            ratio = against_heft(state.policy, [self.instance(VALIDATION, one) for one in numbers])
        else:
            models = [self.curriculum.problem(VALIDATION, one) for one in numbers]
            ratio = cut_training.against_traffic(self.cuts, models)
        with interrupts_deferred():
            if stage == DECODER:
                state.curve.append([step, ratio])
            elif is_last:
                number = state.done[POLICY_GRADIENT]
                state.cut_curve = [*(row for row in state.cut_curve if row[0] != number), [number, ratio]]
            self._record(stage, step, {"validation": ratio})
        self.save_if_changed()
        return True

    def _record(self, stage: str, step: int, figures: Figures) -> None:
        self.state.done[stage] = step
        self.state.curves.add(stage, step, figures)
        self.is_changed = step > 0  # a checkpoint of no steps would only hold the next run to these settings
        if self.log:
            self.log(stage, step, figures)

    def _call_back(self, stage: str, step: int) -> None:
        if self.callback is None:
            return
        try:
            answer = self.callback(stage, step, self.state.curves.at(stage, step))
        except Exception:
            self.save_if_changed()
            raise
        if isinstance(answer, bool | np.bool_) and answer:  # not just any value that a logger returns
            raise _StoppedError

    def save(self) -> None:
        with interrupts_deferred():
            self.is_changed = False  # also if this fails, since a second try would fail too
            self.store(self.state.write)
        self.saved_at = time.monotonic()

    def save_if_changed(self) -> None:
        if self.is_changed:
            self.save()

    @property
    def cuts(self) -> CutNetwork:
        assert self.state.cuts is not None
        return self.state.cuts

    def _instance(self, stream: int, number: int) -> Instance:
        seed = self.settings.seed if stream == TRAINING else 0
        rng = np.random.default_rng((seed, _CONTRACTION, stream, number))
        instance = self.state.design.prepare(as_decoded(self.curriculum.problem(stream, number), rng))
        instance.tensors.to(self.state.device)
        return instance

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng((self.settings.seed, *stream))

    def _seed_torch(self, stage: str, step: int) -> None:
        """For an encoder's dropout."""
        rng = self._rng(_TORCH, list(self.last).index(stage), step)
        torch.default_generator.manual_seed(int(rng.integers(2**63)))

    def _warn_of_other_validation(self) -> None:
        state, step = self.state, self.state.validation_changed_after
        if step is None or step < state.curve[-1][0]:
            return
        has_rounds_left = state.done[POLICY_GRADIENT] < self.last[POLICY_GRADIENT]
        if step < self.settings.steps or (state.cut_curve and has_rounds_left):
            warnings.warn(
                f"an earlier version of laplacer validated this run up to step {step}, on other problems. "
                "Later figures cannot be compared with those. For one curve, train in another `out`.",
                stacklevel=1,
            )
