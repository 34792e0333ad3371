import subprocess
import sys

import numpy as np
import pytest
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.rl import PlacementEnv


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_episode_places_each_group_once_and_rewards_add_up_to_the_drop(microbatches):
    sim = lp.Simulator(random_graph(0), random_cluster(0), microbatches)
    env, wanted = PlacementEnv(sim), np.arange(sim.graph.num_groups) % 3
    observation, first = env.reset(seed=1)
    rewards, endings = [], []
    for row, group in enumerate(env.groups):
        assert observation.shape == env.observation_shape and observation.dtype == np.float32
        assert (observation[:, 3].sum(), observation[:, 4].argmax()) == (row, row)
        observation, reward, terminated, truncated, info = env.step(wanted[group])
        rewards.append(reward)
        endings.append(terminated or truncated)
    assert endings == [False] * (len(wanted) - 1) + [True]
    assert info["assignment"].tolist() == wanted.tolist()
    assert observation[:, 5:].argmax(axis=1).tolist() == wanted[env.groups].tolist()
    assert info["step_time"] == sim.step_times([wanted])[0] == env.plan().step_time
    assert sum(rewards) == pytest.approx(first["step_time"] - info["step_time"])


def test_a_seed_fixes_the_start_and_later_resets_go_on_from_it():
    env = PlacementEnv(lp.Simulator(fork_join(), uniform_cluster(4)))
    first, second, again = (env.reset(seed=seed)[1]["assignment"].tolist() for seed in (3, None, 3))
    assert first == again != second


def test_backward_edges_fold_onto_the_forward_ones():
    env = PlacementEnv(lp.Simulator(chain(3, training=True), uniform_cluster()))
    assert env.edge_index.tolist() == [[0, 1], [1, 2]]


def test_overflow_and_broken_pins_are_penalized():
    env = PlacementEnv(lp.Simulator(chain(2, state=2e9).pin("l1", 1), uniform_cluster(3, memory=3e9)))
    env.reset(options={"assignment": [0, 1]})
    _, reward, _, _, info = env.step(1)
    assert reward < 0 and not info["fits"] and info["action_mask"].tolist() == [False, True, False]
    env.reset(options={"assignment": [0, 1]})
    assert env.step(0)[1] == 0 > env.step(2)[1]


def test_misuse_is_refused():
    env = PlacementEnv(lp.Simulator(chain(1), uniform_cluster()))
    with pytest.raises(lp.LaplacerError, match="Did you mean 'assignment'"):
        env.reset(options={"asignment": [0]})
    env.reset()
    for action in (2, -1, 0.5, [0, 1]):
        with pytest.raises(lp.LaplacerError, match="from 0 to 1"):
            env.step(action)
    env.step(0)
    with pytest.raises(lp.LaplacerError, match="Call reset"):
        env.step(0)


def test_it_needs_no_torch():
    code = "import sys; from laplacer.rl import PlacementEnv; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
