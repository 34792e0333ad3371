import math

import numpy as np
import pytest
import torch
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.nn import LPCAGAT
from laplacer.placers import LpcaGat, Pretrained
from laplacer.rl import instance as instances
from laplacer.rl.decoder import Guide
from laplacer.rl.features import FEATURES
from laplacer.sources.generators import generate_graph

BRANCHY, FOUR = generate_graph("branches", 80, seed=1), uniform_cluster(4, bandwidth=1e10)


def test_recorded_scores_are_the_gradient_of_the_log_probability():
    instance = instances.prepare(evaluator_of(lp.Simulator(fork_join(2, 1, size=1e9), uniform_cluster())))
    rng = np.random.default_rng(0)
    weights, direction = rng.normal(size=(2, 4, len(FEATURES))).astype(np.float32)

    def sample(shift):
        guide = Guide(weights + shift * direction, np.zeros((4, 2), np.float32))
        samples, _ = instance.decode(guide, 1, np.random.default_rng(1), scores=True)
        chances = 1 - samples.bias_scores[0, np.arange(4), samples.assignments[0]]
        return samples, np.log(chances.astype(float)).sum()

    slope = (sample(1e-2)[1] - sample(-1e-2)[1]) / 2e-2
    assert abs(slope) > 0.1
    assert (sample(0)[0].weight_scores[0] * direction).sum() == pytest.approx(slope, rel=1e-2)


def test_devices_are_sampled_as_often_as_the_softmax_says():
    instance = instances.prepare(evaluator_of(lp.Simulator(chain(1), uniform_cluster(3))))
    guide = Guide(np.zeros((1, len(FEATURES)), np.float32), np.log([[1, 2, 5]], dtype=np.float32))
    samples, _ = instance.decode(guide, 4000, np.random.default_rng(0))
    assert np.bincount(samples.assignments[:, 0]) / 4000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.03)


def test_learning_beats_sampling_the_untrained_policy():
    def result(learn):
        placer = LpcaGat(refine=False, pretrained=False, learn=learn)
        return lp.place(BRANCHY, FOUR, placer, lp.Budget(evaluations=1500, threads=1)).step_time

    assert result(True) < 0.98 * result(False)


def test_the_shipped_policy_beats_the_untrained_one_on_new_graphs():
    graphs = [
        generate_graph(family, 150, seed) for family in ("branches", "nested", "towers") for seed in range(3)
    ]
    ratios = [
        lp.place(graph, FOUR, "pretrained").step_time
        / lp.place(graph, FOUR, Pretrained(trained=False)).step_time
        for graph in graphs
    ]
    assert math.prod(ratios) ** (1 / len(ratios)) < 0.98


@pytest.mark.parametrize("evaluations", [1, 2, 40])
@pytest.mark.parametrize("refine", [True, False])
def test_never_slower_than_one_device(refine, evaluations):
    graph, cluster = fork_join(size=1e11), uniform_cluster(4)
    assert (
        lp.place(graph, cluster, LpcaGat(refine=refine), lp.Budget(evaluations=evaluations)).step_time == 12
    )


def test_the_plan_records_the_policys_own_result():
    plan = lp.place(BRANCHY, FOUR, LpcaGat(episodes=20), lp.Budget(evaluations=20_000))
    assert plan.details["episodes"] == 20
    assert plan.step_time < plan.details["policy_step_time"]


class Blind(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LazyLinear(5)

    def forward(self, data):
        return self.layer(data.x)


@pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": name} for name in ("none", "gat", "lpca", "graphsage", "pgnn")),
        {"encoder": LPCAGAT},
        {"encoder": Blind()},
        {"decoder": "append"},
        {"decoder": "independent"},
        {"reading": "literal", "components": 2},
        {"components": 0},
    ],
    ids=str,
)
def test_every_variant_parallelises_a_fork(settings):
    plan = lp.place(
        fork_join(), uniform_cluster(4), LpcaGat(refine=False, **settings), lp.Budget(evaluations=50)
    )
    assert plan.details["policy_step_time"] < 9


def test_an_encoder_of_the_wrong_shape_is_refused():
    class Pooled(torch.nn.Module):
        def forward(self, data):
            return data.x.mean(0)

    with pytest.raises(lp.LaplacerError, match=r"Pooled returned .*shape \(14, width\)"):
        lp.place(fork_join(), uniform_cluster(), LpcaGat(encoder=Pooled(), refine=False))


def test_a_large_graph_is_encoded_coarsely_and_decoded_in_full(monkeypatch):
    monkeypatch.setattr(instances, "MAX_ENCODED_GROUPS", 20)
    instance = instances.prepare(evaluator_of(lp.Simulator(BRANCHY, FOUR)))
    assert len(instance.data.x) <= 40 < len(instance.node_of_group) == BRANCHY.num_groups


def test_the_callers_torch_state_is_left_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        lp.place(BRANCHY, FOUR, LpcaGat(refine=False), lp.Budget(evaluations=40))
    assert (torch.get_rng_state().equal(before[0]), torch.get_num_threads()) == (True, before[1])
