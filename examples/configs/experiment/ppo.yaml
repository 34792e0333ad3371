about: Stable-Baselines3's PPO against random search, Placeto and annealing, on the same 50 groups.
graphs: [inception_v3, nasnet]
clusters: [4xV100-nvlink]
groups: 50
budgets: [{seconds: 20}]
seeds: 3
baseline: random
methods:
  random: {}
  placeto: {}
  anneal: {}
  ppo:
    placer: {_target_: ppo_placer.Ppo}
    versus: [placeto, anneal]
