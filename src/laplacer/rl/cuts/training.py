"""Training the cut network: imitate long searches, then follow the gradient of what short ones reach."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.problem.arrays import Floats, floats
from laplacer.rl.curriculum import TRAINING, Curriculum
from laplacer.rl.cuts.network import TILTS, CutNetwork, tilt_features
from laplacer.rl.cuts.searches import cuts_of_long_search, on_all_cores, short_search_cost
from laplacer.rl.policy import in_training
from laplacer.search.multilevel.contraction import group_graph

Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and out of how much
_WEIGHT_DECAY = 0.05
PAIRS_PER_ROUND = 48
_SPREAD = 0.35  # of a sampled tilt around the present one
_STEP, _STEADY_ROUNDS = 100.0, 8  # the step in round r is _STEP / (r + _STEADY_ROUNDS)
_LARGEST_GAIN = 0.05  # one lucky search must not outweigh a round


class Example(NamedTuple):
    data: Data
    is_cut: torch.Tensor


def search_problems(curriculum: Curriculum, progress: Progress) -> list[tuple[Simulator, np.ndarray]]:
    """The training problems that have edges, each with the cuts of a long search."""
    count, models, searched = curriculum.settings.problems, [], []
    for number in range(count):
        models.append(curriculum.problem(TRAINING, number))
        progress("tracing", number + 1, count)

    def cuts_of(number: int) -> np.ndarray:
        return cuts_of_long_search(models[number], number, curriculum.kept(f"cuts-{number}.json"))

    for model, is_cut in zip(models, on_all_cores(cuts_of, range(count)), strict=True):
        searched.append((model, is_cut))
        progress("long searches", len(searched), count)
    return [(model, is_cut) for model, is_cut in searched if len(is_cut)]


def examples_for(network: CutNetwork, searched: Sequence[tuple[Simulator, np.ndarray]]) -> list[Example]:
    return [Example(_prepared(network, model), network.tilt.new_tensor(is_cut)) for model, is_cut in searched]


def _prepared(network: CutNetwork, model: Simulator) -> Data:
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
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    for rate in learning_rates if examples else ():
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        for number in rng.integers(len(examples), size=batch).tolist():
            data, is_cut = examples[number]
            # A component's sign is arbitrary, and nothing should be learned from it.
            data.lpca = data.lpca * data.lpca.new_tensor(rng.choice([-1, 1], data.lpca.shape[1]))
            with in_training(network):
                torch.nn.functional.binary_cross_entropy_with_logits(network(data), is_cut).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()


@torch.no_grad()
def improved_tilt(
    network: CutNetwork, models: Sequence[Simulator], number: int, rng: np.random.Generator
) -> torch.Tensor:
    """Round `number` of policy gradient with exploration in the parameters (Sehnke et al., 2010).

    One step time says almost nothing about each of a thousand edges. So what is sampled is the `tilt`, which
    has few entries. Each sample is searched beside its mirror image, with the same seed.
    """
    noise, jobs = _SPREAD * rng.standard_normal((len(models), TILTS)), []
    for model, tilt in zip(models, noise, strict=True):
        data, seed = _prepared(network, model), int(rng.integers(2**31))
        odds, change = floats(network(data).cpu().numpy()), tilt_features(data).cpu().numpy() @ tilt
        jobs += [(model, seed, odds + change), (model, seed, odds - change)]
    ahead, behind = np.reshape(list(on_all_cores(lambda job: short_search_cost(*job), jobs)), (-1, 2)).T
    slopes = np.clip((ahead - behind) / 2, -_LARGEST_GAIN, _LARGEST_GAIN)
    gradient = slopes @ noise / (len(models) * _SPREAD**2)
    return network.tilt - network.tilt.new_tensor(_STEP / (number + _STEADY_ROUNDS) * gradient)


def against_traffic(network: CutNetwork, models: Sequence[Simulator]) -> float:
    """The geometric mean of a short search's cost with the network over its cost without."""
    jobs: list[tuple[Simulator, int, Floats | None]] = []
    for seed, model in enumerate(models):
        evaluator = evaluator_of(model)
        jobs += [(model, seed, network.predict(evaluator, group_graph(evaluator))), (model, seed, None)]
    ours, rival = np.reshape(list(on_all_cores(lambda job: short_search_cost(*job), jobs)), (-1, 2)).T
    return float(np.exp(np.mean(ours - rival)))
