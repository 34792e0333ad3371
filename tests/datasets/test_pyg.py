import numpy as np
import pytest
import torch
from torch_geometric.loader import DataLoader

import laplacer as lp
from laplacer.datasets import PlacementDataset

NAMES = ("bert-2pcie-m4", "bert-4fast-unequal-tight", "gpt2-3fast-unequal-m2")


@pytest.fixture(scope="module")
def few():
    test = PlacementDataset(split="test")
    names = [test.problem(index).name for index in range(len(test))]
    return test[[names.index(name) for name in NAMES]]


def test_a_data_is_what_encoders_get_with_the_problems_figures(few):
    data, problem = few[1], few.problem(1)
    for key, value in problem.graph.to_pyg(problem.cluster):
        assert torch.equal(data[key], value)
    assert data.validate() and few.num_features == data.x.shape[1]
    assert (data.name, data.best_step_time.item()) == (NAMES[1], problem.best_step_time)
    assert data.device_speed.tolist() == [1, 0.5, 2, 1] and data.lower_bound < data.best_step_time


def test_problems_follow_slices_and_shuffles(few):
    torch.manual_seed(0)
    shuffled = few.shuffle()[1:]
    assert [shuffled.problem(index).name for index in (0, -1)] == [data.name for data in shuffled]
    assert few.problem(few[2]) is few.problem(NAMES[2]) is few.problem(torch.tensor(2))
    assert PlacementDataset("val").split == "validation"


def test_a_transform_in_place_leaves_the_dataset_as_it_was(few):
    def double(data):
        data.x *= 2
        return data

    doubled = PlacementDataset("test", transform=double)[few.indices()]
    assert torch.equal(doubled[1].x, 2 * few[1].x) and torch.equal(doubled[1].x, 2 * few[1].x)


def test_a_batch_numbers_on_groups_and_devices_but_not_labels_or_counts(few):
    (batch,) = DataLoader(few, batch_size=3)
    assert batch.num_devices.tolist() == [2, 4, 3] and batch.microbatches.tolist() == [4, 1, 2]
    assert batch.name == list(NAMES) and batch.best_step_time.shape == (3,)
    assert torch.equal(batch.y, torch.cat([data.y for data in few]))
    assert batch.group.max() + 1 == sum(few.problem(index).graph.num_groups for index in range(3))
    assert batch.device_batch.tolist() == [0] * 2 + [1] * 4 + [2] * 3
    assert batch.device_batch[batch.link_index].tolist() == [[0] * 2 + [1] * 12 + [2] * 6] * 2
    for parted, data in zip(batch.to_data_list(), few, strict=True):
        assert all(np.array_equal(parted[key], value) for key, value in data)


def test_the_labels_in_the_best_order_give_the_best_plan(few):
    for data in few:
        problem = few.problem(data)
        _, order = problem.best_plan.resolve(problem.graph)
        assert few.plan(data, data.y, order).step_time == data.best_step_time.item()


def test_devices_alone_get_an_order_that_pipelines(few):
    assert few.plan(0, few[0].y.tolist()).step_time < 0.7 * few[0].single_device_time


def test_a_groups_first_node_decides(few):
    data = few[0]
    devices = 1 - data.y
    first = np.unique(data.group, return_index=True)[1]
    devices[first] = data.y[first]
    assert np.array_equal(few.plan(data, devices).devices, few.plan(data, data.y).devices)


def test_bad_predictions_and_names_are_refused(few):
    data = few[1]
    with pytest.raises(lp.NoFitError, match="device 0 needs"):
        few.plan(data, torch.zeros_like(data.y))
    for call, message in (
        (lambda: few.plan(data, data.x), "a whole number for each of the"),
        (lambda: few.plan(data, data.y + 4), "Use 0 to 3"),
        (lambda: few.problem("bert-2pcie"), "Did you mean 'bert-2pcie-m4'"),
        (lambda: few.problem(3), "among these 3"),
        (lambda: few.problem(next(iter(DataLoader(few, 2)))), "to_data_list"),
    ):
        with pytest.raises(lp.LaplacerError, match=message):
            call()


def test_the_features_are_those_of_version_1(few):
    """`rl/node_features.py` computes them on each use, so a change there would reach users' models.

    If this fails, keep the old features for version 1, or release the change as a new version of the dataset.
    """
    means = {  # of each column's absolute values, with later rows weighted more so that their order counts
        NAMES[1]: [
            *(0.4705, 1.0109, 0.4608, 0.6631, 0.7262, 0.7432, 2.282, 0.3935, 0.7814, 0.6864, 0.3878, 0.3432),
            *(0.3994, 0.4276, 0.543, 0, 1.25, 1, 0, 0.3353, 0.5067, 1.3832, 0, 1, 0.4391),
        ],
        NAMES[2]: [
            *(0.424, 0.8752, 0.6632, 0.7825, 0.7058, 0.7224, 2.8576, 0.3473, 0.8246, 0.6388, 0.6308, 0.0219),
            *(0.0455, 0.2817, 0.5191, 0.2075, 0.1511, 0.1133, 0.5, 0.6558, 0.7576, 1.3849, 0, 1, 0.5404),
        ],
    }
    for data in few[1:]:
        found = [
            np.average(rows.abs(), axis=0, weights=np.linspace(1, 2, len(rows)))
            for rows in (data.x, data.edge_attr)
        ]
        assert np.concatenate(found) == pytest.approx(means[data.name], abs=1e-4)
