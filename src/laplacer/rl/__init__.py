"""Learning to place: policies, their trainers and the step-by-step environment."""

from laplacer.rl.environment import PlacementEnv

__all__ = ["PlacementEnv"]
