"""Training, saving and using a policy whose encoder the user wrote."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import MLP, GINEConv

import laplacer as lp
from laplacer.cli import main
from laplacer.cost.model import evaluator_of
from laplacer.experiments.leakage import training_graphs
from laplacer.placers import LpcaGat, Pretrained
from laplacer.rl import curriculum, guidance, pretraining
from laplacer.rl.cuts import searches
from laplacer.rl.cuts.network import prediction_seconds
from laplacer.rl.decoder_training import add_gradient
from laplacer.rl.policy import isolated_torch
from laplacer.rl.policy_file import SHIPPED, load_policy
from laplacer.rl.pretraining import pretrain
from laplacer.rl.training_settings import TrainingSettings
from laplacer.rl.weights import weights_of
from laplacer.search.multilevel.contraction import group_graph
from laplacer.sources.generators import generate_graph

GRAPH, CLUSTER = generate_graph("branches", 30, seed=3), lp.load_cluster("4xV100-pcie")
BUDGET = lp.Budget(evaluations=300)
SIZES = {"steps": 4, "problems_per_step": 1, "problems": 2, "validation_problems": 1, "samples": 2}
TINY = TrainingSettings(**SIZES, families=("towers",), graphs=())


class Gine(nn.Module):
    """With dropout and BatchNorm, and a width of its own."""

    def __init__(self, in_channels, out_channels, hidden=16, dropout=0.5):
        super().__init__()
        self.conv = GINEConv(MLP([in_channels, hidden, 11], dropout=dropout), edge_dim=1)

    def forward(self, data):
        return self.conv(data.x, data.edge_index, data.edge_attr)


class Odd(nn.Module):
    """Tied, lazy, unused and float64 weights, and buffers that are integer or infinite."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.never_called = nn.LazyLinear(6, dtype=torch.float64), nn.LazyLinear(3)
        self.second = self.third = nn.Linear(6, 6, dtype=torch.float64)
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("columns", torch.randperm(in_channels))
        self.register_buffer("ceiling", torch.tensor(torch.inf))

    def forward(self, data):
        return self.third(self.second(self.first(data.x[:, self.columns].double()))).minimum(self.ceiling)


class Bare(nn.Module):
    def forward(self, data):
        return data.x


@pytest.fixture(autouse=True, scope="module")
def small_problems():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            curriculum, "generate_graph", lambda family, _, *more: generate_graph(family, 12, *more)
        )
        patch.setattr(searches, "_MOST_EVALUATIONS", 30)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("gine")
    return pretrain(replace(TINY, encoder=Gine), out), str(out / "policy.safetensors")


def outputs(saved):
    evaluator = evaluator_of(lp.Simulator(GRAPH, CLUSTER))
    return *saved.policy(saved.design.prepare(evaluator)), saved.cuts.predict(
        evaluator, group_graph(evaluator)
    )


@pytest.mark.parametrize("encoder", [Gine, Odd, Bare()], ids=["dropout", "odd weights", "no weights"])
def test_a_run_resumes_to_the_same_weights_and_its_file_to_the_same_outputs(encoder, tmp_path, monkeypatch):
    def press_ctrl_c(*arguments):
        """In the second step, whose forward pass has moved BatchNorm's statistics."""
        calls.append(figures := add_gradient(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return figures

    settings, calls = replace(TINY, encoder=encoder), []
    unbroken = pretrain(settings, tmp_path / "unbroken", cache=tmp_path / "cache")
    monkeypatch.setattr(pretraining, "add_gradient", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        pretrain(settings, tmp_path / "broken")
    pretrain(settings, tmp_path / "broken", cache=tmp_path / "cache")
    loaded = load_policy(tmp_path / "broken/policy.safetensors", encoder)
    for network in ("policy", "cuts"):
        ours, theirs = (weights_of(getattr(saved, network)) for saved in (loaded, unbroken))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(outputs(loaded), outputs(unbroken), rtol=0, atol=0)
    assert not list(tmp_path.glob("*/training-cache"))


def test_plans_for_an_unseen_graph_are_equal_before_and_after_saving(trained, monkeypatch):
    saved, path = trained
    assert saved.policy.encoder.module.conv.nn.norms[0].module.num_batches_tracked == TINY.steps
    placers = Pretrained(weights=path, encoder=Gine), LpcaGat(pretrained=path, encoder=Gine)
    after = [lp.place(GRAPH, CLUSTER, placer, BUDGET) for placer in placers]
    monkeypatch.setattr(guidance, "load_policy", lambda *_: saved)
    for placer, plan in zip(placers, after, strict=True):
        before = lp.place(GRAPH, CLUSTER, placer, BUDGET)
        assert np.array_equal(before.devices, plan.devices) and before.step_time == plan.step_time


def test_the_encoder_of_a_file_does_not_turn_on_fine_tuning(trained, monkeypatch):
    monkeypatch.delattr(LpcaGat, "_run_decoder")
    assert lp.place(GRAPH, CLUSTER, LpcaGat(pretrained=trained[1], encoder=Gine), BUDGET).step_time > 0


def test_fine_tuning_reads_the_file_once(trained, monkeypatch):
    reads = []
    monkeypatch.setattr(guidance, "load_policy", lambda *given: reads.append(given) or trained[0])
    plan = lp.place(GRAPH, CLUSTER, LpcaGat(pretrained=trained[1], encoder=Gine, episodes=4), BUDGET)
    assert len(reads) == 1 and plan.details["episodes"] == 4
    assert trained[0].policy.encoder.module.conv.nn.norms[0].module.num_batches_tracked == TINY.steps


def test_the_cut_network_hands_over_the_data_of_to_pyg_and_counts_its_time(trained):
    cuts, seen = load_policy(trained[1], Gine).cuts, []
    cuts.encoder.outside.module.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    evaluator = evaluator_of(lp.Simulator(GRAPH, CLUSTER))
    cuts.predict(evaluator, group_graph(evaluator))
    torch.testing.assert_close(seen[0].to_dict(), GRAPH.to_pyg(CLUSTER).to_dict(), rtol=0, atol=0)
    assert prediction_seconds(evaluator, cuts) > prediction_seconds(evaluator)


def test_the_untrained_control_needs_no_file(trained):
    controls = (Pretrained(weights=path, trained=False, encoder=Gine) for path in (None, trained[1]))
    assert len({lp.place(GRAPH, CLUSTER, control).step_time for control in controls}) == 1


@pytest.mark.parametrize(("kind", "key"), [(Pretrained, "weights"), (LpcaGat, "pretrained")])
def test_a_file_and_an_encoder_that_do_not_match_are_refused(trained, kind, key):
    for path, encoder, message in [
        (trained[1], {}, "outside encoder Gine.*encoder=Gine"),
        (trained[1], {"encoder": partial(Gine, hidden=8)}, r"has shape \(8, \d+\), and \(16, .*Give Gine"),
        (trained[1], {"encoder": Bare()}, "is only in the file"),
        (str(SHIPPED), {"encoder": Gine}, "built-in encoder 'lpca_gat'.*Leave `encoder` out"),
        (str(SHIPPED), {"encoder": "gat"}, "trained with .*'lpca_gat'"),
    ]:
        with pytest.raises(lp.LaplacerError, match=message):
            lp.place(GRAPH, CLUSTER, kind(**{key: path}, **encoder), BUDGET)


def test_the_shipped_weights_are_not_given_to_an_outside_encoder():
    with pytest.raises(lp.LaplacerError, match="the shipped policy was trained with"):
        lp.place(GRAPH, CLUSTER, Pretrained(encoder=Gine))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Odd, "'outside: Gine', not 'outside: Odd'"),
        ("gat", "not 'gat'"),
        (partial(Gine, dropout=0.1), "encoder.dropout = 0.5, not 0.1"),
    ],
)
def test_resuming_with_another_encoder_is_refused(trained, encoder, message):
    with pytest.raises(lp.LaplacerError, match=message):
        pretrain(replace(TINY, encoder=encoder), trained[1].removesuffix("policy.safetensors"))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (nn.Linear, "could not be made"),
        (nn.Linear(2, 2), "is no encoder"),
        ("gine", "encoder"),
        (None, "empty"),
    ],
)
def test_a_bad_encoder_is_refused_before_any_problem_is_made(encoder, message, tmp_path, monkeypatch):
    monkeypatch.delattr(curriculum.Curriculum, "problem")
    with pytest.raises(lp.LaplacerError, match=message):
        pretrain(replace(TINY, encoder=encoder), tmp_path)


def test_a_finished_module_is_left_as_it_was(tmp_path):
    with isolated_torch(0):
        module = Gine(GRAPH.to_pyg(CLUSTER).num_features, 32)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    pretrain(replace(TINY, encoder=module), tmp_path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_training_graphs_are_known_without_the_encoder(trained):
    assert len(list(training_graphs(trained[1]))) == TINY.problems


def test_the_command_line_trains_and_places_with_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "my_gine", sys.modules[__name__])
    keys = ["encoder._target_=my_gine.Gine", "encoder.hidden=8", "encoder._partial_=true"]
    train = ["train", "steps=1", "problems=1", "graphs=[]", "families=[towers]", "out=policy"]
    assert main([*train, *keys[:2]]) == 1 and "Add `_partial_: true`" in capsys.readouterr().err
    assert main([*train, *keys]) == 0
    assert b"my_gine" not in (tmp_path / "policy/policy.safetensors").read_bytes()
    place = ["place", "graph=vgg16", "cluster=4xV100-pcie", "report=false", "placer=pretrained"]
    assert main([*place, "placer.weights=policy/policy.safetensors", *(f"placer.{key}" for key in keys)]) == 0
