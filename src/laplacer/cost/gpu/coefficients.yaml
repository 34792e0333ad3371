# The coefficients of the model of a GPU's op times. benchmarks/fit_op_times.py writes this file.
#
# Fitted to measurements by the authors of NeuSight (MIT), NVIDIA's aiconfigurator (Apache-2.0), Vidur (MIT),
# DeepBench (Apache-2.0), Liger-Kernel (BSD-2-Clause), timm (Apache-2.0), pytorch-gpu-benchmark (MIT) and
# transformers (Apache-2.0). docs/op-times.md gives the addresses. A cost "in FLOPs" is at `Rates.issue_rate`.
#
# shared    overlap: the power of the norm that joins computing and moving. last_wave: the share of a last
#           wave's idle time that is lost. split: idle SMs shorten a long sum by their ratio to this power.
#           tensor_load, plain_load: FLOPs to bring a byte into a tile. misaligned: their factor for rows that
#           are not aligned. score_extra: FLOPs for a mask or dropout on one score of attention.
#           throttle: the share by which a long product slows down. burst: the seconds at which half of
#           that is reached.
# variants  [traffic, work, edge, load, start]. traffic: times the least time for its bytes. work: times the
#           least time for its FLOPs, or for a stream FLOPs for each element. edge: FLOPs for each result of
#           a product, score of attention or row of a stream. load: times the shared load. start: its fixed
#           cost, in multiples of a device's `launch_overhead`.
# architecture, family, kind  [tensor, plain, memory, issue, power, launch]: factors on the time of tensor
#           cores, of other products, of memory and of instructions, on `throttle` and on `start`.
#           A GPU's three rows multiply, and a missing one is all 1.
# unmeasured  In place of the rows of family and kind, for a known GPU whose family has none:
#           usual * (its watts / 300) ** exponent.
# host      seconds: to issue a pointwise op without autograd. The others are factors, by call and by pass.
# typical_error  The mean error in step time on the test split, over the kind's family. Where that has few
#           steps, it is drawn towards the mean of all GPUs.

shared: {burst: 0.0003223, last_wave: 0.6227, misaligned: 5.551, overlap: 1.683, plain_load: 13.02, score_extra: 19.54,
  split: 0.4547, tensor_load: 9.902, throttle: 0.1301}
variants:
  activation: [1.086, 67.03, 1.0, 1.0, 0.2855]
  batch_norm: [1.452, 30.0, 1033.0, 1.0, 0.8186]
  batch_norm_backward: [3.403, 30.23, 1003.0, 1.0, 1.542]
  batch_norm_channels_last: [0.9944, 29.32, 1000.0, 1.0, 0.7837]
  batch_norm_channels_last_backward: [1.915, 30.05, 1000.0, 1.0, 1.501]
  batch_norm_channels_last_training: [1.783, 30.09, 1000.0, 1.0, 1.505]
  batch_norm_training: [2.091, 30.36, 1004.0, 1.0, 1.515]
  batched_plain_product: [1.218, 1.017, 25.9, 2.363, 0.912]
  batched_product: [1.149, 1.033, 26.51, 0.8302, 0.7967]
  block_softmax: [1.077, 209.4, 8711.0, 1.0, 0.5383]
  cast: [0.993, 48.64, 1.0, 1.0, 0.5102]
  column_reduction: [1.546, 29.87, 1.0, 1.0, 1.52]
  concatenation: [1.681, 80.02, 1.0, 1.0, 0.7054]
  convolution: [0.9965, 0.9861, 28.85, 0.9669, 0.8837]
  convolution_input_gradient: [1.105, 0.9635, 33.7, 1.096, 1.102]
  convolution_weight_gradient: [1.1, 1.104, 39.53, 0.9109, 1.043]
  depthwise: [1.102, 11.28, 54.46, 1.0, 1.001]
  depthwise_channels_last: [1.279, 12.2, 62.09, 1.0, 0.9951]
  depthwise_channels_last_input_gradient: [1.211, 12.09, 61.52, 1.0, 0.9999]
  depthwise_channels_last_weight_gradient: [1.211, 12.08, 60.67, 1.0, 0.9999]
  depthwise_channels_last_wide: [1.197, 11.5, 57.16, 1.0, 0.9966]
  depthwise_input_gradient: [1.246, 13.22, 69.45, 1.0, 1.003]
  depthwise_weight_gradient: [1.249, 13.18, 65.96, 1.0, 1.003]
  depthwise_wide: [1.196, 11.52, 56.86, 1.0, 1.003]
  efficient_attention: [1.188, 1.493, 14.32, 1.0, 1.2]
  efficient_attention_backward: [2.4, 2.28, 30.0, 1.0, 2.4]
  fill: [1.24, 5.003, 1.0, 1.0, 0.5007]
  first_convolution: [1.176, 1.543, 40.77, 1.151, 1.218]
  first_convolution_input_gradient: [1.2, 1.65, 40.0, 1.0, 1.2]
  first_convolution_weight_gradient: [1.209, 2.184, 40.01, 1.749, 1.202]
  flash_attention: [1.427, 0.9937, 47.54, 1.0, 1.55]
  flash_attention_backward: [2.368, 1.275, 29.3, 1.0, 2.374]
  fused: [0.9826, 14.97, 1.0, 1.0, 0.5006]
  group_norm: [1.22, 59.61, 981100.0, 1.0, 2.376]
  group_norm_backward: [2.0, 61.56, 1245000.0, 1.0, 3.048]
  grouped_convolution: [1.212, 1.365, 38.04, 0.9436, 1.206]
  grouped_convolution_input_gradient: [1.206, 1.647, 40.26, 1.013, 1.204]
  grouped_convolution_weight_gradient: [1.205, 1.803, 40.02, 1.026, 1.204]
  layer_norm: [1.494, 32.74, 17220.0, 1.0, 0.6991]
  layer_norm_backward: [2.84, 82.31, 20840.0, 1.0, 2.031]
  layout_change: [1.381, 40.29, 1.0, 1.0, 0.9287]
  log_softmax_backward: [1.821, 40.42, 1000.0, 1.0, 0.5003]
  long_softmax: [2.347, 60.7, 10000.0, 1.0, 0.5001]
  lookup: [1.29, 495.1, 1.0, 1.0, 0.5096]
  odd_grouped_convolution: [1.384, 2.413, 55.41, 1.022, 1.204]
  odd_grouped_convolution_input_gradient: [1.208, 2.433, 41.74, 1.028, 1.201]
  odd_grouped_convolution_weight_gradient: [1.207, 2.807, 40.24, 1.047, 1.201]
  plain_convolution: [1.076, 1.32, 38.95, 1.117, 1.335]
  plain_convolution_input_gradient: [1.088, 1.284, 35.73, 1.239, 1.243]
  plain_convolution_weight_gradient: [1.282, 1.876, 42.3, 0.898, 1.358]
  plain_efficient_attention: [1.2, 1.4, 15.0, 1.0, 1.2]
  plain_efficient_attention_backward: [2.4, 1.68, 30.0, 1.0, 2.4]
  plain_product: [1.068, 1.268, 70.74, 1.167, 0.9526]
  planar_convolution: [1.102, 1.022, 31.32, 0.9114, 1.053]
  planar_convolution_input_gradient: [1.069, 1.453, 36.23, 0.9771, 1.15]
  planar_convolution_weight_gradient: [1.232, 1.984, 40.12, 1.023, 1.155]
  pointwise: [1.097, 13.33, 1.0, 1.0, 0.1965]
  pool: [1.264, 32.69, 240.5, 1.0, 0.5006]
  pool_backward: [1.533, 30.42, 332.2, 1.0, 1.002]
  product: [1.169, 1.049, 12.11, 0.2601, 0.6917]
  random: [1.187, 67.06, 1.0, 1.0, 0.5044]
  reduction: [1.131, 19.75, 1028.0, 1.0, 1.008]
  resampling: [1.361, 594.5, 1.0, 1.0, 0.5]
  scatter: [2.002, 149.6, 1.0, 1.0, 3.993]
  softmax: [1.141, 39.6, 999.5, 1.0, 0.5595]
  softmax_backward: [2.281, 40.43, 1002.0, 1.0, 0.9998]
  sort: [6.0, 1000.0, 1.0, 1.0, 6.0]
  strided: [1.061, 69.07, 1.0, 1.0, 0.5156]
  transposition: [2.286, 110.3, 1.0, 1.0, 0.501]
  winograd: [1.125, 0.5923, 169.5, 1.314, 19.6]
  winograd_filters: [1.749, 103.9, 1.0, 1.0, 0.5276]
  winograd_input_gradient: [1.215, 0.7786, 40.65, 0.9443, 1.16]
  winograd_weight_gradient: [1.196, 0.6535, 39.64, 1.02, 1.172]
architecture:
  Ada: [0.9884, 1.021, 0.9876, 0.9871, 1.587, 0.9129]
  Ampere: [1.011, 0.9697, 0.9961, 0.9757, 0.6941, 1.045]
  Blackwell: [0.972, 1.0, 1.012, 1.014, 0.8942, 0.8771]
  CDNA1: [1.0, 1.003, 1.003, 1.0, 0.9722, 1.005]
  CDNA2: [1.0, 1.007, 1.005, 1.0, 1.002, 1.002]
  Hopper: [0.9963, 0.9919, 0.9722, 0.9904, 0.9429, 0.9628]
  Pascal: [1.0, 1.017, 1.06, 1.117, 1.388, 1.201]
  Turing: [1.011, 1.025, 1.062, 1.01, 1.441, 1.124]
  Volta: [1.009, 0.9435, 1.005, 1.013, 0.8045, 1.11]
family:
  A100: [1.1, 0.918, 1.035, 0.8935, 0.5894, 1.269]
  A40: [1.079, 1.0, 0.9971, 1.028, 0.9457, 0.7486]
  B200: [0.8844, 1.0, 0.9427, 1.005, 0.8952, 0.7847]
  H100: [1.032, 0.9778, 0.9331, 0.9734, 0.4991, 0.9767]
  H200: [0.9591, 1.0, 0.9898, 1.003, 1.71, 0.9208]
  L4: [1.0, 1.059, 1.126, 0.9915, 4.648, 0.9954]
  L40S: [1.141, 1.0, 0.9477, 0.9608, 1.641, 0.8039]
  MI100: [1.0, 1.009, 1.007, 1.0, 0.925, 1.013]
  MI210: [1.0, 1.016, 1.01, 1.0, 1.075, 1.0]
  MI250: [1.0, 1.003, 1.003, 0.9998, 0.9347, 1.005]
  P100: [1.0, 0.9428, 1.144, 1.344, 0.4834, 1.592]
  P4: [1.0, 1.046, 1.004, 1.001, 2.573, 1.0]
  RTX-PRO-6000: [1.095, 1.0, 1.081, 1.035, 1.027, 0.8831]
  RTX2080Ti: [1.018, 0.9864, 1.026, 1.003, 0.982, 1.013]
  RTX3090: [0.868, 1.0, 0.9594, 1.016, 0.6652, 1.185]
  RTX4090: [0.8491, 1.0, 0.9057, 1.012, 0.4854, 0.9683]
  RTX5090: [0.9542, 1.001, 1.014, 0.999, 0.7979, 0.9997]
  T4: [1.012, 1.052, 1.121, 1.022, 2.032, 1.335]
  TITAN-RTX: [1.002, 1.033, 1.03, 1.002, 1.355, 1.024]
  TITAN-Xp: [1.0, 1.063, 1.025, 1.01, 1.94, 1.042]
  V100: [1.024, 0.8506, 1.014, 1.037, 0.5509, 1.345]
kind:
  A100: [1.001, 1.0, 1.004, 1.0, 1.003, 1.004]
  A100-80GB: [1.014, 0.9808, 1.008, 1.0, 0.8866, 1.034]
  A100-PCIe: [1.0, 1.006, 0.9938, 0.9818, 1.036, 1.002]
  A40: [1.012, 1.0, 0.9994, 1.004, 0.992, 0.9549]
  B200: [0.9805, 1.0, 0.9906, 1.001, 0.9822, 0.9622]
  H100: [1.005, 0.9964, 0.9894, 0.9951, 0.8931, 0.9958]
  H200: [0.9934, 1.0, 0.9982, 1.0, 1.09, 0.9873]
  L4: [1.0, 1.009, 1.019, 0.9987, 1.28, 0.9993]
  L40S: [1.021, 1.0, 0.9914, 0.9936, 1.084, 0.966]
  MI100: [1.0, 1.001, 1.001, 1.0, 0.9876, 1.002]
  MI210: [1.0, 1.002, 1.002, 1.0, 1.012, 1.0]
  MI250: [1.0, 1.0, 1.001, 1.0, 0.9892, 1.001]
  P100-PCIe: [1.0, 0.9906, 1.022, 1.048, 0.8882, 1.078]
  P4: [1.0, 1.007, 1.001, 1.0, 1.171, 1.0]
  RTX-PRO-6000-MaxQ: [1.016, 1.0, 1.06, 1.005, 1.151, 0.9994]
  RTX-PRO-6000-Server: [0.9987, 1.0, 0.9553, 1.001, 0.8729, 0.9812]
  RTX2080Ti: [1.003, 0.9979, 1.004, 1.0, 0.9969, 1.001]
  RTX3090: [0.9774, 1.0, 0.9934, 1.003, 0.9325, 1.028]
  RTX4090: [0.974, 1.0, 0.9843, 1.002, 0.8821, 0.9948]
  RTX5090: [0.9926, 1.0, 1.002, 0.9999, 0.9638, 1.0]
  T4: [1.002, 1.008, 1.018, 1.004, 1.126, 1.048]
  TITAN-RTX: [1.0, 1.005, 1.005, 1.0, 1.051, 1.004]
  TITAN-Xp: [1.0, 1.01, 1.004, 1.002, 1.117, 1.007]
  V100: [1.004, 1.003, 1.011, 0.995, 1.046, 1.033]
  V100-PCIe: [1.0, 0.9713, 0.9916, 1.011, 0.8674, 1.014]
host: {attention: 3.553, backward: 1.126, compiled: 0.8006, convolution: 5.611, forward: 2.039, inference: 1.0,
  norm: 1.582, plain: 1.0, product: 1.683, seconds: 1.523e-05}
unmeasured:
  usual: [1.015, 0.981, 1.022, 1.003, 0.972, 1.063]
  exponent: [-0.018, -0.028, -0.056, -0.015, -0.593, -0.098]
typical_error: {A100: 0.1, A100-80GB: 0.1, A100-PCIe: 0.1, H100: 0.04, L4: 0.12, MI100: 0.06, MI210: 0.1,
  MI250: 0.09, P100-PCIe: 0.08, P4: 0.08, RTX-PRO-6000-MaxQ: 0.07, RTX-PRO-6000-Server: 0.07, RTX3090: 0.08,
  RTX4090: 0.07, RTX5090: 0.05, T4: 0.08, V100: 0.06, V100-PCIe: 0.06}
