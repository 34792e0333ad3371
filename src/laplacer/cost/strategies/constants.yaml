# The constants of constants.py. benchmarks/fit_strategies.py writes this file.
# Fitted to the H100 runs of Hugging Face's Ultra-Scale Playbook (Apache-2.0).
linear_seconds: 2.886e-04
hopper_slowdown: 1.264e+00
