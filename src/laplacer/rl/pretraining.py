"""Training one policy over many graphs and clusters, with checkpoints and a validation curve."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from laplacer.cost.model import evaluator_of
from laplacer.errors import LaplacerError, suggest
from laplacer.interrupts import interrupts_deferred
from laplacer.problem.files import PathLike, as_path, validate, write_atomic
from laplacer.rl.curriculum import draw_problem, training_graph
from laplacer.rl.instance import Instance
from laplacer.rl.policy import Policy, isolated_torch
from laplacer.rl.policy_file import Design, SavedPolicy, load_policy
from laplacer.rl.reinforce import Emphasis, as_guide, as_singles, cost_gradients, order_gradient
from laplacer.rl.trainer import greedy_pass
from laplacer.rl.training_settings import TrainingSettings
from laplacer.search import Search, penalized
from laplacer.search.pipeline import score_other_schedules
from laplacer.search.scheduling.heft import score_heft
from laplacer.sources.generators import FAMILIES

FILES = _CHECKPOINT, _POLICY, _CURVE = "checkpoint.safetensors", "policy.safetensors", "validation.csv"
TRAINING, _VALIDATION, _STEP = range(3)  # independent streams of random numbers
_MAY_CHANGE_ON_RESUME = ("device", "checkpoint_every")
_EMPHASIS = Emphasis(entropy=0.04, whole_plan=0.6, resolution=0.01)
_ORDERS = 8  # sampled for one of each problem's assignments
_WARM_UP_STEPS = 50


def pretrain(
    settings: TrainingSettings,
    out: PathLike,
    on_step: Callable[[int], None] = lambda step: None,
    store: Callable[[Callable[[Path], None]], None] | None = None,
) -> SavedPolicy:
    """Write `checkpoint.safetensors`, `policy.safetensors` and `validation.csv` to `out`.

    A step's random numbers depend on its number alone, so on a CPU a run that resumes from the
    checkpoint in `out` ends with the same weights as one that never stopped. Ctrl-C saves the last
    whole step. `store`, if given, is handed a function that writes the files to a folder of its choice.
    """
    design, device, folder = *_checked(settings), as_path(out)

    @cache
    def problem(stream: int, number: int) -> Instance:
        model = draw_problem((settings.seed, stream, number), settings.families, settings.graphs)
        instance = design.prepare(evaluator_of(model))
        instance.data.to(device)
        return instance

    def save() -> SavedPolicy:
        between = {"step": done} if done > curve[-1][0] else {}  # else the curve's last point tells it
        saved = SavedPolicy(policy, design, {**asdict(settings), "curve": curve, **between}, {})
        with interrupts_deferred():
            if store:
                store(partial(_write, saved, optimizer))
            else:
                _write(saved, optimizer, folder)
        return saved

    def validate_if_due() -> None:
        if done > curve[-1][0] and (done % settings.checkpoint_every == 0 or done == settings.steps):
            curve.append([done, _against_heft(policy, validation)])
            save()

    with isolated_torch(settings.seed):
        policy, optimizer, curve, done = _start_or_resume(settings, design, device, folder / _CHECKPOINT)
        validation = [problem(_VALIDATION, number) for number in range(settings.validation_problems)]
        curve = curve or [[0, _against_heft(policy, validation)]]
        validate_if_due()  # the earlier run may have been stopped while it validated
        for step in range(done + 1, settings.steps + 1):
            try:
                rng = np.random.default_rng((settings.seed, _STEP, step))
                optimizer.param_groups[0]["lr"] = _learning_rate(settings, step)
                optimizer.zero_grad()
                for number in rng.integers(settings.problems, size=settings.problems_per_step).tolist():
                    _add_gradient(policy, problem(TRAINING, number), settings.samples, rng)
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                with interrupts_deferred():  # half an update could not be resumed from
                    optimizer.step()
                    done = step
                validate_if_due()
            except KeyboardInterrupt:
                if done > curve[-1][0]:
                    save()
                raise
            on_step(step)
        return save()


def _learning_rate(settings: TrainingSettings, step: int) -> float:
    decay = (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2
    return settings.learning_rate * decay * min(1, step / _WARM_UP_STEPS)


def _checked(settings: TrainingSettings) -> tuple[Design, torch.device]:
    least = dict.fromkeys(
        ("steps", "problems_per_step", "problems", "validation_problems", "checkpoint_every"), 1
    )
    for name, lowest in (least | {"samples": 2, "seed": 0, "learning_rate": 1e-12}).items():
        if not lowest <= getattr(settings, name) < 2**31:
            raise LaplacerError(f"{name} = {getattr(settings, name)}. Give a number from {lowest}.")
    for family in set(settings.families) - FAMILIES.keys():
        raise LaplacerError(f"there is no graph family {family!r}. {suggest(family, FAMILIES)}")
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
    design = validate(Design, {name: getattr(settings, name) for name in Design.model_fields})
    return design, torch.device(settings.device.lower())


def _start_or_resume(
    settings: TrainingSettings, design: Design, device: torch.device, checkpoint: Path
) -> tuple[Policy, torch.optim.Adam, list[list[Any]], int]:
    """The policy, its optimizer, the validation curve and the number of steps done."""
    saved = load_policy(checkpoint) if checkpoint.exists() else None
    policy = (saved.policy if saved else design.build()).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), settings.learning_rate, fused=True)
    if not saved:
        return policy, optimizer, [], 0
    for name, value in json.loads(json.dumps(asdict(settings))).items():
        if name not in _MAY_CHANGE_ON_RESUME and saved.training.get(name) != value:
            raise LaplacerError(
                f"{checkpoint} was trained with {name} = {saved.training.get(name)!r}, not {value!r}. "
                "Give the same settings to resume, or another `out`."
            )
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in saved.optimizer.items():
        _, number, slot = key.split(".")
        state.setdefault(int(number), {})[slot] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    curve = list(saved.training["curve"])
    return policy, optimizer, curve, saved.training.get("step", curve[-1][0])


def _add_gradient(policy: Policy, instance: Instance, count: int, rng: np.random.Generator) -> None:
    """Devices are judged in their likeliest order, and orders against others for the same devices."""
    weights, evaluator = policy(instance), instance.evaluator
    priorities = as_singles(weights.order)
    samples, orders = instance.decode(as_guide(instance, weights.devices), count, rng, scores=True)
    likeliest = instance.sequence(priorities, samples.assignments, orders, None)
    costs = penalized(*evaluator.score(samples.assignments, likeliest.orders))
    first = np.zeros(_ORDERS, int)
    varied = instance.sequence(priorities, samples.assignments[first], orders[first], rng)
    gradients = (
        cost_gradients(instance, samples, costs, _EMPHASIS)[0],
        order_gradient(varied, penalized(*evaluator.score(samples.assignments[first], varied.orders))),
    )
    torch.autograd.backward(weights, [torch.from_numpy(part).to(weights.order.device) for part in gradients])


@torch.no_grad()
def _against_heft(policy: Policy, instances: list[Instance]) -> float:
    """The geometric mean of one greedy pass's cost over HEFT's, overflow penalised in both."""
    ratios = []
    for instance in instances:
        ours, rival = Search(instance.evaluator.model), Search(instance.evaluator.model)
        found = greedy_pass(ours, instance, policy)
        score_other_schedules(ours, found.assignment, found.order)
        score_heft(rival)
        overflow, step_times = np.transpose([ours.incumbent.rank, rival.incumbent.rank])
        ratios.append(np.divide(*penalized(step_times, overflow)))
    return float(np.exp(np.log(ratios).mean()))


def _write(saved: SavedPolicy, optimizer: torch.optim.Adam, folder: Path) -> None:
    state = optimizer.state_dict()["state"]
    slots = {
        f"adam.{number}.{slot}": tensor for number, entry in state.items() for slot, tensor in entry.items()
    }
    saved._replace(optimizer=slots).save(folder / _CHECKPOINT)
    saved.save(folder / _POLICY)
    rows = "".join(f"{step},{ratio:.5f}\n" for step, ratio in saved.training["curve"])
    write_atomic(folder / _CURVE, "step,simulated_cost_over_heft\n" + rows)
