"""The time and the memory of a step under a strategy. docs/strategies.md describes the model.

Equal ranks do equal work, so one rank of each pipeline stage stands for all. `job` holds what strategies have
in common. `rank_times` and `memory` cost one of them, and `step` times its tasks by the rule of `timing.py`.
"""
