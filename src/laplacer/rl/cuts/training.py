"""Training the cut network: imitate long searches, then follow the gradient of what short ones reach."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import entr, expit

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.problem.arrays import Floats, floats
from laplacer.rl.curriculum import TRAINING, Curriculum
from laplacer.rl.curves import Figures
from laplacer.rl.cuts.network import TILTS, CutNetwork, tilt_features
from laplacer.rl.cuts.searches import LONG, SHORT, cuts_of_long_search, on_all_cores, short_search_cost
from laplacer.rl.graph_tensors import GraphTensors
from laplacer.rl.policy import in_training
from laplacer.search.multilevel.contraction import group_graph

Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and out of how much
_WEIGHT_DECAY = 0.05
PAIRS_PER_ROUND = 48
_SPREAD = 0.35  # of a sampled tilt around the present one
_STEP, _STEADY_ROUNDS = 100.0, 8  # the step in round r is _STEP / (r + _STEADY_ROUNDS)
_LARGEST_GAIN = 0.05  # one lucky search must not outweigh a round


class Example(NamedTuple):
    data: GraphTensors
    is_cut: torch.Tensor


def search_problems(curriculum: Curriculum, progress: Progress) -> list[tuple[Simulator, np.ndarray]]:
    """The training problems that have edges, each with the cuts of a long search."""
    count, models, searched = curriculum.settings.problems, [], []
    for number in range(count):
        models.append(curriculum.problem(TRAINING, number))
        progress("tracing", number + 1, count)

    # A few steps of imitation could not repay the longest searches.
    effort = min(max(curriculum.settings.steps, SHORT), LONG)
    stem = "cuts" if effort == LONG else f"cuts-{effort}-an-op"

    def cuts_of(number: int) -> np.ndarray:
        return cuts_of_long_search(models[number], number, curriculum.kept(f"{stem}-{number}.json"), effort)

    for model, is_cut in zip(models, on_all_cores(cuts_of, range(count)), strict=True):
        searched.append((model, is_cut))
        progress("long searches", len(searched), count)
    return [(model, is_cut) for model, is_cut in searched if len(is_cut)]


def examples_for(network: CutNetwork, searched: Sequence[tuple[Simulator, np.ndarray]]) -> list[Example]:
    return [Example(_prepared(network, model), network.tilt.new_tensor(is_cut)) for model, is_cut in searched]


def _prepared(network: CutNetwork, model: Simulator) -> GraphTensors:
    evaluator = evaluator_of(model)
    return network.prepare(evaluator, group_graph(evaluator))


def imitate(
    network: CutNetwork,
    examples: Sequence[Example],
    learning_rates: Iterator[float],
    batch: int,
    rng: np.random.Generator,
) -> None:
    """One step of AdamW on the cross-entropy for each learning rate. All problems weigh the same."""
    optimizer = imitation_optimizer(network)
    for rate in learning_rates if examples else ():
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        for example in draw_batch(examples, batch, rng):
            add_imitation_gradient(network, example)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()


def imitation_optimizer(network: CutNetwork) -> torch.optim.AdamW:
    return torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)


def draw_batch(examples: Sequence[Example], size: int, rng: np.random.Generator) -> Iterator[Example]:
    for number in rng.integers(len(examples), size=size).tolist() if examples else ():
        data = examples[number].data
        # A component's sign is arbitrary, and nothing should be learned from it.
        data.lpca = data.lpca * data.lpca.new_tensor(rng.choice([-1, 1], data.lpca.shape[1]))
        yield examples[number]


def add_imitation_gradient(network: CutNetwork, example: Example) -> Figures:
    """Add one example's gradient. The tilt is left out, or an extended run would learn to cancel it."""
    with in_training(network):
        odds = network(example.data, tilted=False)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(odds, example.is_cut)
    torch.autograd.backward(loss)
    return {"loss": loss.item(), "entropy": _entropy(odds.detach().cpu().numpy())}


def _entropy(odds: np.ndarray) -> float:
    """The mean entropy of whether an edge is cut, in nats."""
    return float((entr(expit(odds)) + entr(expit(-odds))).sum() / max(len(odds), 1))


@torch.no_grad()
def improved_tilt(
    network: CutNetwork, models: Sequence[Simulator], number: int, rng: np.random.Generator
) -> tuple[torch.Tensor, Figures]:
    """Round `number` of policy gradient with exploration in the parameters (Sehnke et al., 2010).

    One step time says almost nothing about each of a thousand edges. So what is sampled is the `tilt`, which
    has few entries. Each sample is searched beside its mirror image, with the same seed.
    """
    noise, jobs, entropies = _SPREAD * rng.standard_normal((len(models), TILTS)), [], []
    for model, tilt in zip(models, noise, strict=True):
        data, seed = _prepared(network, model), int(rng.integers(2**31))
        odds, change = floats(network(data).cpu().numpy()), tilt_features(data).cpu().numpy() @ tilt
        jobs += [(model, seed, odds + change), (model, seed, odds - change)]
        entropies.append(_entropy(odds))
    ahead, behind = np.reshape(list(on_all_cores(lambda job: short_search_cost(*job), jobs)), (-1, 2)).T
    slopes = np.clip((ahead - behind) / 2, -_LARGEST_GAIN, _LARGEST_GAIN)
    gradient = slopes @ noise / (len(models) * _SPREAD**2)
    rate = _STEP / (number + _STEADY_ROUNDS)
    alone = np.log([evaluator_of(model).single_device_time() for model in models])
    reward = float(np.mean(alone - (ahead + behind) / 2))
    figures = {"reward": reward, "entropy": float(np.mean(entropies)), "learning_rate": rate}
    return network.tilt - network.tilt.new_tensor(rate * gradient), figures


def against_traffic(network: CutNetwork, models: Sequence[Simulator]) -> float:
    """The geometric mean of a short search's cost with the network over its cost without."""
    jobs: list[tuple[Simulator, int, Floats | None]] = []
    for seed, model in enumerate(models):
        evaluator = evaluator_of(model)
        jobs += [(model, seed, network.predict(evaluator, group_graph(evaluator))), (model, seed, None)]
    ours, rival = np.reshape(list(on_all_cores(lambda job: short_search_cost(*job), jobs)), (-1, 2)).T
    return float(np.exp(np.mean(ours - rival)))
