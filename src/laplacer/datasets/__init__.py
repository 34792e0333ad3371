"""A frozen benchmark of placement problems, as a PyG dataset, and the leaderboard that scores against it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laplacer.datasets.pyg import PlacementDataset as PlacementDataset

__all__ = ["PlacementDataset"]


def __getattr__(name: str) -> Any:
    """The class loads on first use, so that scoring plans imports no torch."""
    if name == "PlacementDataset":
        from laplacer.datasets.pyg import PlacementDataset

        return PlacementDataset
    raise AttributeError(f"module 'laplacer.datasets' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
