# Coefficients of nccl.py, in seconds and plain ratios. benchmarks/fit_nccl.py writes this file.
# Fitted to nccl-tests' timings by NVIDIA (ai-dynamo/aiconfigurator, Apache-2.0) and by AWS
# (aws-samples/awsome-distributed-training, MIT-0). An architecture's entries replace those of nvlink.
network:
  share: 7.536e-01
  slowness: 1.182e+01
  fill_per_hop: 2.235e-05
nvlink:
  start: 6.705e-06
  hop: 9.445e-07
  fill: 1.920e-05
  fill_per_hop: 3.073e-06
  slowness: 1.930e+00
  own_chunk: 4.767e-01
  share: 9.825e-01
  switch_share: 8.104e-01
pcie:
  start: 4.080e-06
  hop: 1.497e-06
  fill: 1.210e-05
  fill_per_hop: 2.278e-06
  slowness: 1.641e+00
  own_chunk: 2.113e-01
  share: 8.986e-01
  crowded_share: 5.282e-01
Ampere:
  delay: 1.254e+00
  share: 9.728e-01
  own_chunk: 5.753e-01
Blackwell:
  delay: 1.239e+00
  share: 1.000e+00
  own_chunk: 4.830e-01
  switch_share: 6.595e-01
Hopper:
  delay: 7.753e-01
  share: 1.000e+00
  own_chunk: 4.943e-01
  switch_share: 7.980e-01
