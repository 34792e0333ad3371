"""Integer programs for CP-SAT, and the bounds that they prove."""
