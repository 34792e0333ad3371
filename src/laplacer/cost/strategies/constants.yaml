# The constants of cost/strategies. benchmarks/fit_strategies.py writes this file.
linear_seconds: 3.0e-04
overlap_power: 4.0
interference: 0.2
