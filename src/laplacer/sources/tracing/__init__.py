"""From a PyTorch model to a graph: `capture` records a `Program`, which `graphs` describes."""

from laplacer.sources.tracing.entry import trace, trace_program

__all__ = ["trace", "trace_program"]
