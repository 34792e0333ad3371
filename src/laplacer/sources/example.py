"""A model with the arguments to trace it on."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from laplacer.problem import Graph

if TYPE_CHECKING:
    import torch

    from laplacer.sources.tracing.program import Program


@dataclass
class Example:
    name: str
    model: "torch.nn.Module"
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    training: bool = True
    optimizer: str | None = None
    info: dict[str, Any] = field(default_factory=dict)  # added to the graph's

    def trace(self) -> tuple[Graph, "Program"]:
        from laplacer.sources.tracing import trace_program

        graph, program = trace_program(
            self.model,
            self.args,
            self.kwargs,
            training=self.training,
            optimizer=self.optimizer,
            name=self.name,
        )
        return replace(graph, info={**graph.info, **self.info}), program
