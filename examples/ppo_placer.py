"""Stable-Baselines3's PPO as a placer. It trains within the budget, and its best episode is the plan.

pip install ".[gym]" stable-baselines3
python examples/ppo_placer.py
cd examples
laplacer bench experiment=ppo --config-dir configs out=../out/ppo
"""

from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import laplacer as lp
from laplacer.placers import SearchPlacer


@dataclass(frozen=True, kw_only=True)
class Ppo(SearchPlacer):
    name = "ppo"
    env_id: str = "laplacer.gym:laplacer/Scheduling-v0"
    groups: int = 50
    num_envs: int = 8
    learning_rate: float = 0.002
    discount: float = 0.9

    def load(self):
        torch.set_num_threads(1)  # the networks are too small to gain from more
        torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its slow imports are then off the clock

    def run(self, search):
        def make_env():  # on the search, every simulation is counted and the best plan is kept
            return gymnasium.make(self.env_id, search=search, groups=self.groups)

        envs = make_vec_env(make_env, self.num_envs)
        model = PPO(
            "MlpPolicy",
            VecNormalize(envs, norm_obs=False, gamma=self.discount),
            learning_rate=self.learning_rate,
            gamma=self.discount,
            n_steps=128,
            batch_size=256,
            n_epochs=4,
            seed=search.seed % 2**32,
            device="cpu",
        )
        model.set_logger(Logger(None, []))  # the default one leaves a folder behind
        model.learn(2**62, callback=lambda *_: not search.exhausted)
        returns = [episode["r"] for episode in model.ep_info_buffer]
        search.details["mean_return"] = float(np.mean(returns)) if returns else None  # of the last 100


if __name__ == "__main__":
    graph, cluster = lp.load_graph("inception_v3"), lp.load_cluster("4xV100-pcie")
    print(lp.place(graph, cluster, Ppo(), lp.Budget(seconds=20), seed=0))
