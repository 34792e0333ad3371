"""Learning to place: policies, their trainers and the step-by-step environment."""

from typing import TYPE_CHECKING, Any

from laplacer.rl.environment import PlacementEnv
from laplacer.rl.training_settings import TrainingSettings

if TYPE_CHECKING:
    from laplacer.rl.pretraining import pretrain

__all__ = ["PlacementEnv", "TrainingSettings", "pretrain"]


def __getattr__(name: str) -> Any:
    if name != "pretrain":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from laplacer.rl.pretraining import pretrain  # this imports torch

    return pretrain
