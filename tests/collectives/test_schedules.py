import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from laplacer.collectives import Algorithm, binomial_tree, hierarchical_tree, knomial_tree
from laplacer.collectives.schedules import schedule
from laplacer.errors import LaplacerError

SHAPES = [
    ("binomial", 2),
    ("knomial", 3),
    ("knomial", 40),
    ("hierarchical", 2),
    ("hierarchical", 3),
    ("ring", 2),
]


def test_a_parent_is_the_rank_with_its_lowest_digit_cleared():
    assert knomial_tree(10, 3) == [-1, 0, 0, 0, 3, 3, 0, 6, 6, 0]
    assert binomial_tree(33) == [-1] + [rank & (rank - 1) for rank in range(1, 33)]
    assert knomial_tree(1, 5) == [-1]


def test_another_root_turns_the_tree():
    assert knomial_tree(10, 3, root=8) == [8, 8, 1, 1, 8, 4, 4, 8, -1, 8]


def test_a_hierarchical_tree_leaves_each_host_once():
    hosts = list("abcabcabca")
    for root in range(len(hosts)):
        parents = hierarchical_tree(hosts, 3, root)
        leaving = [hosts[r] for r, parent in enumerate(parents) if parent >= 0 and hosts[parent] != hosts[r]]
        assert parents.index(-1) == root
        assert sorted(leaving) == sorted(set(hosts) - {hosts[root]})


def test_a_ring_crosses_between_hosts_once_per_host():
    hosts = np.arange(12) % 3
    ring = schedule("all_reduce", 1200, hosts, "ring")
    assert (hosts[ring.source] != hosts[ring.target])[ring.step == 0].sum() == 3


def contributions(messages):
    """Whose data each rank holds in each piece at the end, and how many times over."""
    held = {(r, p): Counter([(r, p)]) for r in range(messages.ranks) for p in range(messages.pieces)}
    for step in np.unique(messages.step):
        rows = list(zip(*(column[messages.step == step] for column in messages[3:]), strict=True))
        assert not {(s, p) for s, _, p, _ in rows} & {(t, p) for _, t, p, _ in rows}, "sent while written"
        for source, target, piece, combines in rows:
            held[target, piece] = held[source, piece] + (held[target, piece] if combines else Counter())
    return held


@pytest.mark.parametrize("collective", ["reduce", "broadcast", "all_reduce"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_contribution_arrives_exactly_once(collective, shape):
    rng = np.random.default_rng(0)
    for size in (1, 2, 3, 7, 8, 13):
        for segment in (None, 17):
            root = int(rng.integers(size))
            messages = schedule(collective, 100, rng.integers(3, size=size), Algorithm(*shape, segment), root)
            assert size == 1 or 100 / messages.pieces <= (segment or 100)
            givers = [root] if collective == "broadcast" else range(size)
            for (rank, piece), held in contributions(messages).items():
                if collective != "reduce" or rank == root:
                    assert held == Counter((giver, piece) for giver in givers)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: knomial_tree(0, 2), "size = 0"),
        (lambda: knomial_tree(10**12, 2), "size = "),
        (lambda: knomial_tree(4, 1), "radix = 1"),
        (lambda: knomial_tree(4, 2.5), "radix = 2.5"),
        (lambda: knomial_tree(4, 2, root=4), "root = 4.*0 to 3"),
        (lambda: hierarchical_tree([]), "number of ranks"),
        (lambda: hierarchical_tree(8), "hosts = 8"),
        (lambda: hierarchical_tree([[0, 1], [2, 3]]), "a name or a number for each rank"),
        (lambda: Algorithm("rign"), "Did you mean 'ring'"),
        (lambda: Algorithm("binomial", 4), "takes no radix"),
        (lambda: Algorithm("ring", segment_bytes=0), "segment_bytes = 0"),
        (lambda: schedule("allreduce", 8, "ab", "ring"), "Did you mean 'all_reduce'"),
        (lambda: schedule("reduce", float("nan"), "ab", "ring"), "nbytes = nan"),
        (lambda: schedule("reduce", 1e12, "ab", Algorithm("binomial", segment_bytes=1)), "past the limit"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(LaplacerError, match=words):
        call()


def test_hosts_in_a_tensor_group_the_ranks_as_a_list_does():
    assert hierarchical_tree(pytest.importorskip("torch").tensor([0, 1, 0, 1])) == [-1, 0, 0, 1]


def test_importing_collectives_leaves_torch_out():
    code = "import sys, laplacer.collectives; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
