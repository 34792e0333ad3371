"""The outer search: which micro-batches, replicas and reduction to use, within one budget."""
