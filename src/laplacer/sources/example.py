"""A model with the arguments to trace it on."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from laplacer.problem import Graph
from laplacer.sources.options import Options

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
    autocast: str | None = None
    tf32: bool | None = None
    compiled: bool | None = None
    new_tokens: int | None = None

    def with_options(self, options: Options) -> "Example":
        """A copy with the options that change the trace, but not the model or its arguments."""
        names = ("autocast", "tf32", "compiled", "new_tokens")
        return replace(self, **{name: getattr(options, name) for name in names})

    def trace(self) -> tuple[Graph, "Program"]:
        from laplacer.sources.tracing import trace_program

        graph, program = trace_program(
            self.model,
            self.args,
            self.kwargs,
            training=self.training,
            optimizer=self.optimizer,
            name=self.name,
            autocast=self.autocast,
            tf32=self.tf32,
            compiled=self.compiled,
            new_tokens=self.new_tokens,
        )
        return replace(graph, info={**graph.info, **self.info}), program
