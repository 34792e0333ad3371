"""What a strategy makes of a traced graph: its layers, one rank's share of each op, and their order."""
