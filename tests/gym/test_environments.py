import subprocess
import sys
import warnings
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from instances import chain, fork_join, random_cluster, random_graph, uniform_cluster
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.placers import SearchPlacer
from laplacer.rl import PlacementEnv
from laplacer.rl.decoder import Guide
from laplacer.rl.features import FEATURES
from laplacer.rl.instance import prepare
from laplacer.search import Search
from laplacer.sources.generators import generate_graph

PLACEMENT, SCHEDULING = (f"laplacer.gym:laplacer/{name}-v0" for name in ("Placement", "Scheduling"))
both = pytest.mark.parametrize("name", [PLACEMENT, SCHEDULING], ids=["placement", "scheduling"])
USUAL = {"graph": fork_join(3, 2, size=3e8), "cluster": uniform_cluster(3)}
TIGHT = {"graph": chain(6, size=1e8, state=1e9, training=True), "cluster": uniform_cluster(3, memory=2.9e9)}
PINNED = {"graph": chain(4, size=1e8).pin("l1", 2).bar("l2", 0), "cluster": uniform_cluster(3)}
PROBLEMS = {
    "usual": USUAL,
    "one group": {"graph": chain(1), "cluster": uniform_cluster()},
    "one device": {"graph": chain(3), "cluster": uniform_cluster(1)},
    "no time": {"graph": chain(3, seconds=0.0), "cluster": uniform_cluster()},
    "tight": TIGHT,
    "pinned": PINNED,
    "microbatches": USUAL | {"graph": chain(5, size=1e8, training=True), "microbatches": 3, "groups": 3},
    "max_load": USUAL | {"cost_model": "max_load", "groups": 4},
}


def play(env, choose=None, seed=0, **options):
    """One episode, by default of random allowed actions: its rewards, and its first and last info."""
    env.action_space.seed(seed)
    (observation, first), rewards = env.reset(seed=seed, **options), []
    info, is_over = first, False
    while not is_over:
        action = choose(observation, info) if choose else env.action_space.sample(info["action_mask"])
        observation, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        is_over = terminated or truncated
        assert observation in env.observation_space
    return rewards, first, info | {"truncated": truncated}


@both
@pytest.mark.parametrize("problem", PROBLEMS)
def test_gymnasium_and_stable_baselines_find_no_fault(name, problem):
    env = gymnasium.make(name, **PROBLEMS[problem])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env.unwrapped)
        check_for_sb3(env, skip_render_check=False)
        assert np.isfinite(play(env)[0]).all()


@both
def test_names_and_paths_give_the_problem_and_groups_shortens_an_episode(name, tmp_path):
    uniform_cluster(4).save(tmp_path / "cluster.yaml")
    fork_join().save(tmp_path / "graph.json")
    for graph, cluster in (("vgg16", "4xV100-pcie"), (tmp_path / "graph.json", tmp_path / "cluster.yaml")):
        env = gymnasium.make(name, graph=graph, cluster=cluster, groups=6)
        assert len(play(env)[0]) == 6
        plan, simulator = env.unwrapped.plan(), lp.Simulator(lp.load_graph(graph), lp.load_cluster(cluster))
        assert simulator.plan(*plan.resolve(simulator.graph)).step_time == plan.step_time


def test_placement_is_the_released_loop_with_rewards_in_one_device_times():
    released = PlacementEnv(lp.Simulator(**TIGHT))
    env, start = gymnasium.make(PLACEMENT, **TIGHT), {"assignment": [0, 0, 1, 1, 2, 2]}
    assert env.reset(options=start)[0].tolist() == released.reset(options=start)[0].ravel().tolist()
    for device in (1, 0, 0, 2, 2, 1):
        (observation, reward, *_), (rows, seconds, *_) = env.step(device), released.step(device)
        assert observation.tolist() == rows.ravel().tolist() and reward == pytest.approx(seconds / 12)


def test_rewards_add_up_to_what_the_simulator_says():
    rewards, first, last = play(gymnasium.make(PLACEMENT, **USUAL))
    assert sum(rewards) == pytest.approx((first["step_time"] - last["step_time"]) / 6)
    rewards, _, last = play(gymnasium.make(SCHEDULING, **USUAL))
    assert sum(rewards) == pytest.approx(-last["step_time"] / 6)


def test_scheduling_blames_a_delay_on_the_choice_that_caused_it():
    env, devices = (
        gymnasium.make(SCHEDULING, graph=chain(4, size=2e9), cluster=uniform_cluster()),
        [0, 0, 1, 1],
    )
    assert play(env, lambda *_: devices.pop(0))[0] == pytest.approx([-1, 0, -2 / 4, 0])


def test_scheduling_penalizes_overflow():
    env = gymnasium.make(SCHEDULING, graph=chain(3, state=2e9), cluster=uniform_cluster(2, memory=3e9))
    rewards, _, last = play(env)
    assert not last["fits"] and sum(rewards) == pytest.approx(-(1 + 0.1 + 4 / 3))
    with pytest.raises(lp.NoFitError):
        env.unwrapped.plan()


@pytest.mark.parametrize(
    "problem",
    [
        {"graph": generate_graph("branches", 80, seed=1), "cluster": uniform_cluster(4, bandwidth=1e10)},
        {"graph": random_graph(3), "cluster": random_cluster(3), "microbatches": 2},
        TIGHT,
        PINNED,
    ],
)
def test_a_policys_greedy_choices_give_the_decoders_own_plan(problem):
    simulator, devices = lp.Simulator(**problem), problem["cluster"].num_devices
    instance, groups = prepare(evaluator_of(simulator)), simulator.graph.num_groups
    noise = np.random.default_rng(0).normal(size=(instance.data.num_nodes, len(FEATURES)))
    weights = (list(FEATURES.values()) + 3 * noise).astype(np.float32)
    guide = Guide(weights[instance.node_of_group.numpy()], np.zeros((groups, devices), np.float32))
    samples, orders = instance.decode(guide, 1, None)

    def greedy(observation, info):
        features, mask, node = np.split(observation, [devices * len(FEATURES), devices * (len(FEATURES) + 1)])
        assert node[:24].tolist() == instance.data.x[info["node"]].tolist()
        logits = (features.reshape(devices, -1) * weights[info["node"]]).sum(axis=1, dtype=float)
        return np.where(mask, logits, -np.inf).argmax()

    env = gymnasium.make(SCHEDULING, search=(search := Search(simulator)))
    play(env)  # an episode leaves nothing behind for the next
    search.best = None
    play(env, greedy)
    assert len(set(search.best.assignment)) > 1
    assert search.best.assignment.tolist() == samples.assignments[0].tolist()
    assert search.best.order.tolist() == orders[0].tolist()


def test_merged_groups_are_scheduled_with_the_cost_models_own_op_times():
    class SlowFirstDevice(lp.Simulator):
        op_seconds = np.tile([100.0, 1.0], (4, 1))

    env = gymnasium.make(
        SCHEDULING, graph=chain(4), cluster=uniform_cluster(), cost_model=SlowFirstDevice, groups=2
    )
    observation, _ = env.reset()
    assert observation[0] > 0.5 > observation[len(FEATURES)]


@both
def test_a_masked_action_breaks_no_pin_or_bar(name):
    env, masks = gymnasium.make(name, **PINNED), []

    def always_the_first(_, info):
        assert env.get_wrapper_attr("action_masks")().tolist() == info["action_mask"].astype(bool).tolist()
        masks.append(info["action_mask"].tolist())
        return 0

    start = {"assignment": [1, 2, 2, 1]} if name == PLACEMENT else None
    _, _, last = play(env, always_the_first, options=start)
    assert masks == [[1, 1, 1], [0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert last["fits"] and last["assignment"].tolist() == [0, 2, 2, 0]


def test_scheduling_masks_devices_without_room():
    last = play(gymnasium.make(SCHEDULING, **TIGHT), lambda *_: 0)[2]
    assert last["fits"] and np.bincount(last["assignment"]).tolist() == [2, 2, 2]


@both
def test_an_encoder_gets_the_graph_with_the_current_node_marked(name):
    env = gymnasium.make(name, graph=chain(3), cluster=uniform_cluster()).unwrapped
    env.reset(seed=0)
    data = env.to_pyg(env.step(0)[0])
    assert data.validate() and data.edge_index.tolist() == env.edge_index.tolist() == [[0, 1], [1, 2]]
    assert data.current.tolist() == [False, True, False]
    env.step(0)
    assert not env.to_pyg(env.step(0)[0]).current.any()
    env.to_pyg().x.zero_()
    assert env.to_pyg().x.any() and "current" not in env.to_pyg()
    if name == SCHEDULING:
        assert torch.equal(env.to_pyg().x, chain(3).to_pyg(uniform_cluster()).x)


def assert_same_steps(envs, others, steps):
    envs.action_space.seed(0)
    assert data_equivalence(envs.reset(seed=5), others.reset(seed=5), exact=True)
    for _ in range(steps):
        actions = envs.action_space.sample()
        assert data_equivalence(envs.step(actions), others.step(actions), exact=True)


@both
@pytest.mark.parametrize("problem", ["tight", "pinned", "one group"])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_native_vector_equals_the_sync_one(name, problem, mode):
    native = gymnasium.make_vec(name, 3, autoreset_mode=mode, **PROBLEMS[problem])
    sync = gymnasium.make_vec(name, 3, "sync", {"autoreset_mode": mode}, **PROBLEMS[problem])
    assert (native.observation_space, native.action_space) == (sync.observation_space, sync.action_space)
    assert_same_steps(native, sync, 16)
    assert native.action_masks().tolist() == np.array(sync.call("action_masks")).tolist()


@both
def test_the_native_vector_equals_the_async_one(name):
    native = gymnasium.make_vec(name, 2, **USUAL)
    play(gymnasium.make(name, **USUAL))  # so that the workers need not compile
    workers = gymnasium.make_vec(name, 2, "async", **USUAL)
    try:
        assert_same_steps(native, workers, 10)
    finally:
        workers.close()


def test_scheduling_is_prepared_without_torchs_threads_which_hang_after_a_fork(monkeypatch):
    threads = []
    monkeypatch.setattr(
        "laplacer.rl.instance.prepare",
        lambda merged: threads.append(torch.get_num_threads()) or prepare(merged),
    )
    gymnasium.make(SCHEDULING, **USUAL)
    assert threads == [1]


def test_without_autoreset_a_finished_vector_waits_for_reset():
    envs = gymnasium.make_vec(PLACEMENT, 2, autoreset_mode="Disabled", **PROBLEMS["one group"])
    envs.reset(seed=[1, None])
    terminated = envs.step([0, 1])[2]
    with pytest.raises(lp.LaplacerError, match="Call reset"):
        envs.step([0, 1])
    with pytest.raises(lp.LaplacerError, match="begin and end together"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    envs.reset(options={"reset_mask": terminated})
    assert envs.step([0, 1])[2].all()


class Watched(lp.Simulator):
    """Notes every batch that it is asked for."""

    def __init__(self, *problem):
        super().__init__(*problem)
        self.batches = []

    def step_times(self, assignments, order=None):
        self.batches.append(super().step_times(assignments, order))
        return self.batches[-1]


def test_the_native_vector_simulates_its_episodes_in_one_batch():
    envs = gymnasium.make_vec(PLACEMENT, 4, simulator=(simulator := Watched(*USUAL.values())))
    envs.reset(options={"assignment": [0] * 8})
    envs.step([0, 1, 2, 1])
    assert [len(batch) for batch in simulator.batches] == [4, 3] and simulator.rows_scored == 7


@dataclass(frozen=True, kw_only=True)
class RandomAgent(SearchPlacer):
    env_id: str
    mode: str

    def run(self, search):
        envs = gymnasium.make_vec(self.env_id, 3, self.mode, search=search)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        truncations = 0
        for _ in range(80):  # far past the budget
            _, rewards, _, truncated, _ = envs.step(envs.action_space.sample())
            assert np.isfinite(rewards).all()
            truncations += truncated.sum()
        search.details.update(
            truncations=int(truncations), times=np.concatenate(search.model.batches).tolist()
        )


@both
@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_on_a_search_every_simulation_counts_and_the_budget_truncates(name, mode):
    agent, budget = RandomAgent(env_id=name, mode=mode), lp.Budget(evaluations=14)
    plan = lp.place(*USUAL.values(), agent, budget, cost_model=Watched)
    assert plan.evaluations == len(plan.details["times"]) == 14 and plan.details["truncations"]
    assert plan.step_time == min(plan.details["times"]) == plan.curve[-1].step_time


@both
def test_an_environment_keeps_to_a_budget_of_its_own_and_keeps_the_best_plan(name):
    env, ends = gymnasium.make(name, budget=lp.Budget(evaluations=12), **USUAL), []
    while not env.unwrapped.exhausted:
        ends.append(play(env, seed=len(ends))[2]["step_time"])
    rewards, _, last = play(env)
    plan = env.unwrapped.plan()
    assert last["truncated"] and len(rewards) == 1
    assert plan.evaluations == 12 and plan.curve[-1].step_time == plan.step_time <= min(ends)


@pytest.mark.parametrize("cost_model", [lp.Simulator, Watched])
def test_steps_on_a_plain_placers_simulator_are_its_evaluations(cost_model):
    class Plain:
        def place(self, simulator, budget, seed):
            released = PlacementEnv(simulator)
            released.reset(options={"assignment": [0] * 8})
            released.step(1)
            released.step(0)  # moves nothing
            envs = [gymnasium.make(SCHEDULING, simulator=simulator) for _ in range(3)]
            for env in envs:
                play(env)
            return envs[0].unwrapped.plan()

    assert lp.place(*USUAL.values(), Plain(), cost_model=cost_model).evaluations == 2 + 3


def test_a_search_from_another_process_is_refused():
    search = Search(lp.Simulator(**USUAL))
    search.pid += 1
    with pytest.raises(lp.LaplacerError, match="would not count"):
        gymnasium.make(PLACEMENT, search=search).reset()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": None}, "has no cluster"),
        ({"graph": "vgg61"}, "vgg16"),
        ({"graph": 3}, "3"),
        ({"group": 3}, "Did you mean 'groups'"),
        ({"groups": 0}, "groups = 0"),
        ({"microbatches": "auto"}, "microbatches = 'auto'"),
        ({"cost_model": "steam"}, "Did you mean 'stream'"),
        ({"budget": 20}, "laplacer.Budget"),
        ({"search": "anneal"}, "SearchPlacer.run"),
        ({"simulator": lp.Simulator(**USUAL)}, "already settles `graph`"),
        ({"graph": chain(2, state=2e15)}, "fit"),
        ({"num_envs": 0}, "num_envs = 0"),
        ({"autoreset_mode": "same_step"}, "Did you mean 'SameStep'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(lp.LaplacerError, match=message):
        gymnasium.make_vec(PLACEMENT, **USUAL | options)


def test_misuse_is_refused():
    env = gymnasium.make(PLACEMENT, **PINNED).unwrapped
    merged = gymnasium.make(PLACEMENT, groups=1, **USUAL)
    for misuse, message in (
        (env.plan, "Play an episode"),
        (env.action_masks, "Call reset"),
        (lambda: env.step(0), "Call reset"),
        (lambda: env.reset(options={"asignment": [0]}), "Did you mean 'assignment'"),
        (lambda: env.reset(options={"assignment": [0, 0, 1, 1]}), "group 1 on device 0, against a pin"),
        (lambda: merged.reset(options={"assignment": [0, 1] * 4}), "merged it with"),
        (lambda: env.to_pyg(np.zeros(3)), "one episode's"),
    ):
        with pytest.raises(lp.LaplacerError, match=message):
            misuse()
    env.reset()
    for action in (3, -1, 0.5, [0, 1], None):
        with pytest.raises(lp.LaplacerError, match="from 0 to 2"):
            env.step(action)


def test_without_gymnasium_the_released_environment_imports_and_the_new_ones_name_the_extra():
    code = "import sys; sys.modules['gymnasium'] = None; import laplacer.rl; import laplacer.gym"
    assert (
        'pip install ".[gym]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
