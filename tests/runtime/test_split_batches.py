"""A split batch against plain PyTorch on the whole batch."""

import copy
import random
import warnings
from collections import Counter

import pytest
import torch
from small_models import accumulate, build, random_plan
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import laplacer as lp

CORES = ["cpu:0", "cpu:1"]
FAST = lp.Cluster([{"count": 2, "memory": "1 GiB"}], {"bandwidth": "900 GB/s"})
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


class Model(nn.Module):
    """Every size is 4, as the batch is, so that none gives the batch away."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.conv, self.rnn, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.GRU(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("classes", torch.tensor([1.0, 2.0, 0.5, 3.0]))
        self.register_buffer("calls", torch.zeros(()))
        self.double()

    def forward(self, *args):
        return self.function(self, *args)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def place(model, args, count, training=True):
    graph = lp.trace(model, args, training=training)
    return lp.apply(model, random_plan(graph, 2, 0, count), CORES)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_step(placed, reference, *args):
    placed.zero_grad(), reference.zero_grad()
    (expected := reference(*args)).backward()
    torch.testing.assert_close((placed.step(*args), gradients(placed)), (expected, gradients(reference)))


def tokens(h, y, **options):
    return functional.cross_entropy(h.flatten(0, 1), y.flatten(), **options)


def added_in_place(m, h, y):
    total = torch.ones(2, dtype=h.dtype)
    total[0] += h.square().sum()
    total[1] = tokens(h, y)
    return total.mean()


# Each takes the model, (batch, length, width) scores, and labels of which some are -100.
LOSSES = {
    "tokens": lambda m, h, y: tokens(h, y),
    "classes first": lambda m, h, y: functional.cross_entropy(h.transpose(1, 2), y),
    "weighted classes": lambda m, h, y: tokens(h, y, weight=m.classes),
    "smoothed labels": lambda m, h, y: tokens(h, y, label_smoothing=0.1),
    "own labels": lambda m, h, y: tokens(h, h.argmax(-1)),
    "sum": lambda m, h, y: tokens(h, y, reduction="sum"),
    "sum over the rows' number": lambda m, h, y: h.square().sum() / len(h),
    "rows over their number": lambda m, h, y: (h.square() / h.shape[0]).sum(),
    "mask's sum": lambda m, h, y: (h.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    "mask's sum as a number": lambda m, h, y: h.sum() / ((y >= 0).sum().item() + 1),
    "squared error": lambda m, h, y: functional.mse_loss(h, h.detach().sign()),
    "two denominators": lambda m, h, y: tokens(h, y) + 0.3 * h.abs().mean() + h.sum() + 2,
    "weight penalty": lambda m, h, y: h.square().sum() + m.a.weight.square().sum(),
    "learned weighting": lambda m, h, y: tokens(h, y) * m.b.bias[0].exp() - m.b.bias[0],
    "added in place": added_in_place,
    "less a teacher's": lambda m, h, y: tokens(h, y) - tokens(functional.one_hot(y.abs() % 4, 4).double(), y),
}
INEXACT_LOSSES = {
    "root": lambda m, h, y: h.square().mean().sqrt(),
    "largest": lambda m, h, y: h.max(),
    "ratio": lambda m, h, y: h.sigmoid().sum() / (1 + h.abs().sum()),
    "negatives": lambda m, h, y: functional.cross_entropy(h[:, 0] @ h[:, 1].T, torch.arange(len(h))),
}
LAYERS = {
    "linear": lambda m, h: m.b(h).tanh(),
    "convolution": lambda m, h: m.conv(h),
    "recurrent": lambda m, h: m.rnn(h.transpose(0, 1))[0].transpose(0, 1),
    "attention": lambda m, h: functional.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0],
    "layer norm": lambda m, h: functional.layer_norm(h, (4,), m.b.bias),
    "group norm": lambda m, h: functional.group_norm(h, 2),
    "instance norm": lambda m, h: functional.instance_norm(h, weight=m.b.bias),
    "two views": lambda m, h: torch.mul(*m.b(torch.cat([h, -h])).chunk(2)),
    "last token": lambda m, h: h + h[torch.arange(len(h)), h[..., 0].argmax(1)][:, None],
    "learned token": lambda m, h: torch.cat([m.b.bias.repeat(len(h), 1, 1), h[:, 1:]], 1),
    "fixed batch size": lambda m, h: h.reshape(len(h), -1).softmax(1).view(-1, 4, 4),
    "squeezed": lambda m, h: h * h.mean(1, keepdim=True).squeeze().reshape(-1, 1, 4),
    "checkpoint": lambda m, h: checkpoint(m.b, h, use_reentrant=False),
    "written through a view": lambda m, h: (
        h.clone().transpose(0, 2).mul_(m.classes[:, None, None]).transpose(0, 2)
    ),
}
MIXING_LAYERS = {
    "centred": lambda m, h: h - h.mean(0),
    "softmax": lambda m, h: h.softmax(0),
    "rolled": lambda m, h: h + h.roll(1, 0),
    "flipped": lambda m, h: h * h.flip(0),
    "running sum": lambda m, h: h.cumsum(0),
    "first row": lambda m, h: h * h[0],
    "sorted": lambda m, h: h[h.sum((1, 2)).argsort()],
    "row numbers": lambda m, h: h * torch.arange(len(h))[:, None, None],
    "similarities": lambda m, h: ((h[:, 0] @ h[:, 1].T) @ h.flatten(1)).view_as(h).tanh(),
    "scrambled": lambda m, h: h.transpose(0, 1).reshape(h.shape) + h,
}


def labelled(batch=4):
    """The first half of the rows has no labels at all, and the last is short."""
    torch.manual_seed(1)
    labels = torch.randint(4, (batch, 4))
    labels[: batch // 2], labels[-1, 2:] = -100, -100
    return draw(batch, 4, 4), labels


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_weighed_by_its_own_denominator(loss):
    model = Model(lambda m, x, y: LOSSES[loss](m, m.a(x), y))
    reference, placed = copy.deepcopy(model), place(model, labelled(), 2)
    for size in (4, 3):
        assert_same_step(placed, reference, *labelled(size))
    torch.testing.assert_close(placed(*labelled(3)), reference(*labelled(3)))


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_that_keep_samples_apart_split_exactly_down_to_one_sample(layer):
    model = Model(lambda m, x, y: tokens(LAYERS[layer](m, m.a(x)), y))
    assert lp.trace(model, labelled(), training=True).info["batch"]["dim"] == 0
    assert_same_step(place(model, labelled(), 4), copy.deepcopy(model), *labelled())


def random_case(seed):
    """Returns the model, and whether all its pieces keep the samples apart."""
    rng = random.Random(seed)
    layers = rng.choices(list(LAYERS), k=2) + rng.sample(list(MIXING_LAYERS), rng.random() < 0.4)
    rng.shuffle(layers)
    loss, length_first = rng.choice([*LOSSES, *INEXACT_LOSSES, None, None, None, None]), rng.random() < 0.3

    def forward(m, x, y):
        h = m.a(x.transpose(0, 1) if length_first else x)
        for layer in layers:
            h = (LAYERS | MIXING_LAYERS)[layer](m, h)
        if loss is None:
            return torch.cat([h, h + 1]), h.transpose(0, 1).flatten(0, 1), h.mean(0)
        return (LOSSES | INEXACT_LOSSES)[loss](m, h, y)

    def batch(size):
        x, y = labelled(size)
        return x.transpose(0, 1) if length_first else x, y

    is_separable = loss not in INEXACT_LOSSES and MIXING_LAYERS.keys().isdisjoint(layers)
    return Model(forward), batch, loss is not None, is_separable, rng.choice([2, 4]), rng.choice([4, 4, 3])


def outcome(model, batch, training, count, size):
    reference = copy.deepcopy(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            placed = place(model, batch(4), count, training)
            got = (placed.step if training else placed)(*batch(size)), gradients(placed)
        except lp.LaplacerError:
            return "refused"
    if any("can change the result" in str(warning.message) for warning in caught):
        return "warned"
    expected = reference(*batch(size))
    if training:
        expected.backward()
    torch.testing.assert_close(got, (expected, gradients(reference)))
    return "equal"


def test_a_random_model_is_equal_warned_of_or_refused_and_never_silently_different():
    seen = Counter()
    for seed in range(60):
        model, batch, training, is_separable, count, size = random_case(seed)
        seen[result := outcome(model, batch, training, count, size)] += 1
        assert result == "equal" or not is_separable, f"seed {seed}"
    assert min(seen[result] for result in ("equal", "warned", "refused")) >= 2


@pytest.mark.parametrize("items", [7, torch.tensor(7), None])
def test_a_language_model_with_padding_and_a_given_count_of_tokens(items):
    model, draw = build("gpt2")
    reference, batch = copy.deepcopy(model), draw()[1] | {"num_items_in_batch": items}
    batch["labels"][0], batch["labels"][1, 3:] = -100, -100
    placed = lp.apply(model, random_plan(lp.trace(model, (), batch, training=True), 2, 0, 4), CORES)
    (expected := reference(**batch).loss).backward()
    torch.testing.assert_close((placed.step(**batch), gradients(model)), (expected, gradients(reference)))


def test_inputs_are_cut_where_the_trace_has_the_batch():
    """A square matrix stays whole, labels come flattened, and the length comes first."""
    model = Model(lambda m, square, x, y: tokens(m.rnn(x @ square)[0], y))
    args = draw(4, 4), draw(3, 4, 4), torch.randint(4, (12,))
    graph = lp.trace(model, args, training=True)
    assert (graph.batch_size, graph.info["batch"]["input"], graph.info["batch"]["dim"]) == (4, "args1", 1)
    assert_same_step(place(model, args, 2), copy.deepcopy(model), *args)


def test_a_last_batch_of_one_sample_is_not_cut_along_its_length():
    model, x = nn.TransformerEncoderLayer(4, 2, 4).eval(), torch.randn(6, 4, 4)
    torch.testing.assert_close(place(model, x, 2, training=False)(x[:, :1]), model(x[:, :1]))


PAIRINGS = {
    "halves": lambda scores: torch.sub(*scores.chunk(2)),
    "neighbours": lambda scores: scores[::2] - scores[1::2],
    "groups": lambda scores: (scores.view(-1, 2) - scores.view(-1, 2).mean(1, keepdim=True)).flatten(),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_rows_that_the_model_pairs_up_stay_together(pairing):
    model = Model(lambda m, x: functional.logsigmoid(PAIRINGS[pairing](m.a(x).sum(1))).mean())
    reference, placed = copy.deepcopy(model), place(model, draw(8, 4), 2)
    for rows in (8, 6):
        assert_same_step(placed, reference, draw(rows, 4))


def test_a_loop_over_the_rows_is_not_taken_for_a_recurrence():
    model = Model(lambda m, x: torch.stack([m.b(row.amax(0)) for row in m.a(x)]).square().mean())
    with pytest.warns(UserWarning, match="position in the batch"):
        assert_same_step(place(model, x := draw(4, 5, 4), 2), copy.deepcopy(model), x)


def test_a_length_that_comes_first_is_known_also_where_samples_mix():
    model = Model(lambda m, x: m.rnn(x)[0].square().mean().sqrt())
    assert lp.trace(model, draw(6, 4, 4), training=True).info["batch"]["dim"] == 1


def length_first():
    return nn.GRU(4, 4), (torch.zeros(5, 2, 4),)


def test_a_factorys_batch_size_goes_to_the_batchs_own_dimension():
    graph = lp.load_graph(f"{__file__}:length_first", batch_size=8, training=False)
    assert (graph.batch_size, graph.info["inputs"]["input"]["shape"]) == (8, [5, 8, 4])


def two_towers(m, left, right):
    return functional.cross_entropy(m.a(left).mean(1) @ m.b(right).mean(1).T, torch.arange(len(left)))


@pytest.mark.parametrize("options", [{"microbatches": "auto"}, {"replicas": "auto"}])
def test_auto_leaves_a_batch_whole_where_samples_mix_and_says_why(options):
    args, budget = (draw(8, 4096, 4), draw(8, 4096, 4)), lp.Budget(evaluations=200)
    apart = Model(lambda m, left, right: m.b(m.a(left + right)).square().mean())
    plans = [
        lp.place(lp.trace(model, args, training=True), FAST, "contiguous", budget, **options)
        for model in (apart, Model(two_towers))
    ]
    assert [plan.microbatches > 1 or bool(plan.replica_devices) for plan in plans] == [True, False]
    assert "stays whole" in str(plans[1]) and "combines different samples" in str(plans[1])
    assert "Try microbatches" not in str(plans[1])


def test_an_explicit_count_is_gradient_accumulation_and_warns_once(tmp_path):
    model, args = Model(two_towers), (draw(4, 3, 4), draw(4, 3, 4))
    reference, graph = copy.deepcopy(model), lp.trace(model, args, training=True)
    with pytest.warns(UserWarning, match="gradient accumulation") as caught:
        plan = lp.place(graph, FAST, "heft", microbatches=2)
        placed = lp.apply(model, plan, CORES)
        loss = placed.step(*args)
        placed(*(tensor[:3] for tensor in args))
    assert len(caught) == 1 and "can change the result" in str(plan)
    expected = accumulate(reference, args, {}, 2)
    torch.testing.assert_close((loss, gradients(model)), (expected, gradients(reference)))
    plan.save(tmp_path / "plan.json")
    with pytest.warns(UserWarning, match="gradient accumulation"):
        lp.apply(model, lp.load_plan(tmp_path / "plan.json"), CORES).step(*args)


@pytest.mark.parametrize(
    "loss", ["tokens", "learned weighting", "sum", "sum over the rows' number", "mask's sum", "squared error"]
)
def test_accumulated_parts_are_weighed_by_their_denominators_too(loss):
    """The counter alone makes this split inexact, so the loss must come out as the whole batch's."""
    model = Model(lambda m, x, y: (m.calls.add_(1), LOSSES[loss](m, m.a(x), y))[1])
    reference, placed = copy.deepcopy(model), place(model, labelled(6), 3)
    with pytest.warns(UserWarning, match="changes calls"):
        for size in (6, 5):
            assert_same_step(placed, reference, *labelled(size))


def test_an_accumulated_part_without_labels_is_never_nan():
    def pseudo_labelled(m, x, y):
        h = m.a(x)
        return h.square().mean() + tokens(h, torch.where(y < 0, y, h.argmax(-1))) * m.b.bias[0].exp()

    model = Model(pseudo_labelled)
    with pytest.warns(UserWarning, match="a figure for the whole batch"):
        loss = place(model, labelled(), 2).step(*labelled())
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_a_sum_beside_a_mean_cannot_be_accumulated():
    model = Model(lambda m, x: m.a(x).softmax(0).square().mean() + m.a(x).sum())
    with pytest.warns(UserWarning), pytest.raises(lp.LaplacerError, match="adds a sum over the samples"):
        place(model, draw(4, 4), 2).step(draw(4, 4))


def pooled_by_graph(m, nodes, graph_of, targets):
    pooled = torch.zeros(len(targets), 4, dtype=nodes.dtype).index_add(0, graph_of, m.a(nodes))
    return functional.mse_loss(m.b(pooled.tanh()), targets)


EDGES = torch.tensor([[0, 1, 2, 3, 0], [3, 2, 1, 0, 2]])
MEANINGLESS = {
    "'args1' holds positions": (
        lambda m, x, edges: m.b(x.index_add(0, edges[1], m.a(x)[edges[0]]).tanh()).sum(),
        EDGES,
    ),
    "holds positions": (pooled_by_graph, torch.tensor([0, 0, 0, 1]), draw(2, 4)),
    "input 'args1' holds": (lambda m, x, at: m.a(x)[at[:, 0].long() * 2 + 1].sum(), torch.zeros(3, 2)),
    "as the edges of a graph": (
        lambda m, x, graph_of: m.b((graph_of @ m.a(x).tanh()).tanh()).sum() + x.sum(),
        draw(1, 4),
    ),
    "each pair of samples": (lambda m, x, near: m.b(near @ m.a(near @ x).tanh()).tanh().sum(), draw(4, 4)),
    "the list 'args1'": (
        lambda m, x, sizes: sum(m.a(row)[:n].sum() for row, n in zip(x, sizes, strict=False)),
        [1, 2, 3, 4],
    ),
    "an entry for each sample": (
        lambda m, x, scales: (m.a(x) * torch.tensor(scales)[:, None]).sum(),
        [1.0, 2.0, 3.0, 4.0],
    ),
    "classes may have an entry": (lambda m, x: (m.a(x) * m.classes[:, None]).sum(),),
}


@pytest.mark.parametrize("reason", MEANINGLESS)
def test_a_split_that_means_nothing_is_refused(reason):
    function, *more = MEANINGLESS[reason]
    model, args = Model(function), (draw(4, 4), *more)
    graph = lp.trace(model, args, training=True)
    for options in ({"microbatches": 2}, {"replicas": 2}):
        with pytest.raises(lp.LaplacerError, match=reason):
            lp.place(graph, FAST, "heft", **options)
    assert lp.place(graph, FAST, "heft", lp.Budget(evaluations=50), microbatches="auto").microbatches == 1
    plan = random_plan(graph, 2, 0, 2)
    del plan.graph_info["batch"]  # as in a plan from before graphs said it
    with pytest.raises(lp.LaplacerError, match=reason):
        lp.apply(model, plan, CORES).step(*args)


def test_inference_that_mixes_samples_is_refused():
    graph = lp.trace(Model(lambda m, x: m.a(x).softmax(0)), draw(4, 4))
    with pytest.raises(lp.LaplacerError, match="'_softmax' combines different samples"):
        lp.place(graph, FAST, "heft", microbatches=2)


def test_batch_norm_is_allowed_mentioned_and_never_left_one_value():
    model, x = Model(lambda m, x: m.b(m.norm(m.a(x))).square().mean()), draw(4, 4)
    reference, graph = copy.deepcopy(model), lp.trace(model, x, training=True)
    plan = lp.place(graph, FAST, "heft", microbatches=2)
    assert "Batch norm" in str(plan) and "Batch norm" not in str(lp.place(graph, FAST, "heft"))
    placed = lp.apply(model, plan, CORES)
    torch.testing.assert_close(placed.step(x), accumulate(reference, (x,), {}, 2))
    assert_same_step(placed, reference, x[:3])
    with pytest.raises(lp.LaplacerError, match="at most 2"):
        lp.place(graph, FAST, "heft", microbatches=4)
    probed = lp.place(graph, FAST, "heft", lp.Budget(evaluations=500), microbatches="auto")
    assert list(probed.details["microbatch_probes"]) == ["1", "2"]


def test_each_dropout_and_part_has_its_own_mask_but_noise_on_a_weight_is_shared():
    def noisy(m, x):
        return (
            functional.dropout(x),
            functional.dropout(x),
            x * functional.dropout(m.a.weight).flatten().repeat(16),
        )

    x = torch.ones(2, 256, dtype=torch.float64)
    first, second, shared = place(Model(noisy), x, 2, training=False)(x)
    for one, other in ((first, second), first):
        assert 0.35 < (one == other).double().mean() < 0.65
    assert torch.equal(*shared)


def test_a_checkpoint_draws_each_parts_noise_again():
    def noise(weight, rows):
        return torch.rand(rows, 4, dtype=weight.dtype) * weight

    model = Model(lambda m, x: (x + checkpoint(noise, m.a.bias, len(x), use_reentrant=False)).sum())
    loss = place(model, x := torch.zeros(4, 4, dtype=torch.float64), 2).step(x)
    torch.testing.assert_close((model.a.bias * model.a.bias.grad).sum(), loss)  # as the loss is linear in it
