"""Data-parallel replicas of one placement, under the stream model."""

from laplacer.cost.replicas.checks import check_replicas, check_stream_model
from laplacer.cost.replicas.model import Replicas, replay, rescore_replicas

__all__ = ["Replicas", "check_replicas", "check_stream_model", "replay", "rescore_replicas"]
