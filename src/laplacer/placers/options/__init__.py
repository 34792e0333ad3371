"""The keywords of `laplacer.place` that wrap a placer: micro-batches, replicas, modules, warm starts."""
