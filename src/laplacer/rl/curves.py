"""The figures of a training run, by stage and step. docs/training.md defines them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

STAGES = DECODER, IMITATION, POLICY_GRADIENT = "decoder", "imitation", "policy_gradient"
FIGURES = ("reward", "loss", "entropy", "learning_rate", "validation")
HEADER = ",".join(("stage", "step", *FIGURES)) + "\n"
Figures = dict[str, float]


class Curves:
    """Kept in the checkpoint, from which the CSV and TensorBoard's events are written.

    So they hold each step once, whenever a run was stopped.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._rows: dict[str, dict[int, Figures]] = {stage: {} for stage in STAGES}
        for stage in STAGES:
            for name in FIGURES:
                for step, value in tensors.get(f"{stage}.{name}", torch.empty(0, 2)).tolist():
                    self.add(stage, int(step), {name: value})

    def add(self, stage: str, step: int, figures: Figures) -> None:
        self._rows[stage].setdefault(step, {}).update(figures)

    def at(self, stage: str, step: int) -> Figures:
        return dict(self._rows[stage].get(step, {}))

    def __iter__(self) -> Iterator[tuple[str, int, Figures]]:
        return ((stage, step, rows[step]) for stage, rows in self._rows.items() for step in sorted(rows))

    def tensors(self) -> dict[str, Tensor]:
        """For each `<stage>.<figure>`, rows of a step and its value."""
        points: dict[str, list[tuple[int, float]]] = {}
        for stage, step, figures in self:
            for name, value in figures.items():
                points.setdefault(f"{stage}.{name}", []).append((step, value))
        return {name: torch.tensor(rows, dtype=torch.float64) for name, rows in points.items()}

    def csv(self) -> str:
        rows = (
            [stage, str(step), *(f"{figures[name]:.6g}" if name in figures else "" for name in FIGURES)]
            for stage, step, figures in self
        )
        return HEADER + "".join(",".join(row) + "\n" for row in rows)


def mean_of(parts: list[Figures]) -> Figures:
    return {name: sum(part[name] for part in parts) / len(parts) for name in (parts[0] if parts else ())}
