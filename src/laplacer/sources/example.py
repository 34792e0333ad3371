"""A model with the arguments to trace it on."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from laplacer.problem import Graph
from laplacer.sources.options import Options

if TYPE_CHECKING:
    import torch

    from laplacer.sources.tracing.program import Program

_TRACE_OPTIONS = ("autocast", "tf32", "compiled", "new_tokens")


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
        return replace(self, **{name: getattr(options, name) for name in _TRACE_OPTIONS})

    def graph(self) -> Graph:
        """Quicker than `trace`, since repeated blocks need not run."""
        from laplacer.sources.tracing import trace

        return self._with_info(trace(self.model, self.args, self.kwargs, **self._settings()))

    def trace(self) -> tuple[Graph, "Program"]:
        from laplacer.sources.tracing import trace_program

        graph, program = trace_program(self.model, self.args, self.kwargs, **self._settings())
        return self._with_info(graph), program

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "training", "optimizer", *_TRACE_OPTIONS)}

    def _with_info(self, graph: Graph) -> Graph:
        return replace(graph, info={**graph.info, **self.info})
