# The known kinds of GPU.
#
# tflops   Dense peaks of a matrix product that accumulates in float32, as PyTorch's do. On GeForce cards that
#          is half of the advertised rate. A dtype that is left out has no units of its own: tf32, float16 and
#          bfloat16 then run at float32's rate, and float8 at float16's.
# memory   MiB, as the driver shows them. `sold_as` lists the sizes in GB by which this very part goes.
# bandwidth  Of the memory, in GB/s. `l2` is in MiB, and `sms` counts SMs or compute units.
# watts    The board's power limit.
# pcie     The generation. Every kind has 16 lanes.
# nvlink   The count of links, the GB/s that a send reaches over one, and how a machine wires them: a `switch`,
#          a `mesh` of all pairs, the DGX-1's `cube`, or a `bridge` between two cards. For AMD, Infinity Fabric.
# network  Gbit/s of one host in the maker's reference machine; 100 if left out.
# family, edition  How a name is read: `H100 NVL` is edition `nvl` of family `H100`.
#
# Every figure is from the document named in `source`, written down from memory, unless `checked` lists it.
# Those were compared with:
#   lightning  the table of peaks in Lightning-AI/pytorch-lightning, src/lightning/fabric/utilities/throughput.py
#   aic        NVIDIA's system files in ai-dynamo/aiconfigurator, src/aiconfigurator/systems/
#   nccl       the link rates in NVIDIA/nccl, src/graph/topo.h
#   smi        published output of nvidia-smi
#   rocm       AMD's table of GPU specifications, rocm.docs.amd.com
#   listings   third parties' copies of the specifications
#   timings    the measurements that docs/collectives.md credits

P4:
  architecture: Pascal
  tflops: {float64: 0.17, float32: 5.5}
  memory: 7680
  sold_as: [8]
  bandwidth: 192
  sms: 20
  l2: 2
  watts: 75
  pcie: 3
  source: NVIDIA Tesla P4 datasheet
  checked: {}
P100-PCIe:
  family: P100
  edition: pcie
  architecture: Pascal
  tflops: {float64: 4.7, float32: 9.3}
  memory: 16384
  sold_as: [16]
  bandwidth: 732
  sms: 56
  l2: 4
  watts: 250
  pcie: 3
  source: NVIDIA Tesla P100 for PCIe datasheet
  checked: {}
TITAN-Xp:
  architecture: Pascal
  tflops: {float64: 0.38, float32: 12.1}
  memory: 12288
  sold_as: [12]
  bandwidth: 548
  sms: 30
  l2: 3
  watts: 250
  pcie: 3
  source: NVIDIA TITAN Xp product page
  checked: {}
V100:
  architecture: Volta
  tflops: {float64: 7.8, float32: 15.7, float16: 125}
  memory: 16384
  sold_as: [16]
  bandwidth: 900
  sms: 80
  l2: 6
  watts: 300
  pcie: 3
  nvlink: [6, 22.5, cube]
  network: 400
  source: NVIDIA V100 datasheet, and the Volta architecture whitepaper
  checked: {lightning: tflops, timings: nvlink}
V100-PCIe:
  family: V100
  edition: pcie
  architecture: Volta
  tflops: {float64: 7, float32: 14, float16: 112}
  memory: 16384
  sold_as: [16]
  bandwidth: 900
  sms: 80
  l2: 6
  watts: 250
  pcie: 3
  source: NVIDIA V100 datasheet
  checked: {lightning: tflops}
T4:
  architecture: Turing
  tflops: {float64: 0.25, float32: 8.1, float16: 65}
  memory: 15360
  sold_as: [16]
  bandwidth: 320
  sms: 40
  l2: 4
  watts: 70
  pcie: 3
  source: NVIDIA T4 datasheet
  checked: {lightning: float32 float16, listings: float64 bandwidth sms l2 pcie}
RTX2080Ti:
  architecture: Turing
  tflops: {float64: 0.44, float32: 14.2, float16: 56.9}
  memory: 11264
  sold_as: [11]
  bandwidth: 616
  sms: 68
  l2: 5.5
  watts: 260
  pcie: 3
  nvlink: [2, 20, bridge]
  source: NVIDIA Turing architecture whitepaper, Founders Edition
  checked: {lightning: float32}
TITAN-RTX:
  architecture: Turing
  tflops: {float64: 0.51, float32: 16.3, float16: 130}
  memory: 24576
  sold_as: [24]
  bandwidth: 672
  sms: 72
  l2: 6
  watts: 280
  pcie: 3
  nvlink: [2, 20, bridge]
  source: NVIDIA TITAN RTX product page
  checked: {lightning: float32}
A100:
  architecture: Ampere
  tflops: {float64: 19.5, float32: 19.5, tf32: 156, float16: 312, bfloat16: 312}
  memory: 40960
  sold_as: [40]
  bandwidth: 1555
  sms: 108
  l2: 40
  watts: 400
  pcie: 4
  nvlink: [12, 20, switch]
  network: 1600
  source: NVIDIA A100 datasheet, and the Ampere architecture whitepaper
  checked: {lightning: float32 tf32 float16 bfloat16, listings: bandwidth sms l2 pcie, nccl: nvlink}
A100-PCIe:
  family: A100
  edition: pcie
  architecture: Ampere
  tflops: {float64: 19.5, float32: 19.5, tf32: 156, float16: 312, bfloat16: 312}
  memory: 40960
  sold_as: [40]
  bandwidth: 1555
  sms: 108
  l2: 40
  watts: 250
  pcie: 4
  nvlink: [12, 20, bridge]
  source: NVIDIA A100 datasheet
  checked: {lightning: float32 tf32 float16 bfloat16, listings: bandwidth sms l2 pcie, nccl: nvlink}
A100-80GB:
  family: A100
  architecture: Ampere
  tflops: {float64: 19.5, float32: 19.5, tf32: 156, float16: 312, bfloat16: 312}
  memory: 81920
  sold_as: [80]
  bandwidth: 2039
  bandwidth_as_card: 1935  # the one figure in which the PCIe card differs
  sms: 108
  l2: 40
  watts: 400
  pcie: 4
  nvlink: [12, 20, switch]
  network: 1600
  source: NVIDIA A100 datasheet
  checked: {lightning: float32 tf32 float16 bfloat16, nccl: nvlink}
A10G:
  architecture: Ampere
  tflops: {float64: 0.55, float32: 35, tf32: 35, float16: 70, bfloat16: 70}
  memory: 23028
  sold_as: [24]
  bandwidth: 600
  sms: 80
  l2: 6
  watts: 300
  pcie: 4
  source: NVIDIA A10G datasheet for AWS. The A10 is another GPU
  checked: {smi: memory, listings: bandwidth}
A40:
  architecture: Ampere
  tflops: {float64: 0.58, float32: 37.4, tf32: 74.8, float16: 149.7, bfloat16: 149.7}
  memory: 46068
  sold_as: [48]
  bandwidth: 696
  sms: 84
  l2: 6
  watts: 300
  pcie: 4
  nvlink: [4, 12, bridge]
  source: NVIDIA A40 datasheet
  checked: {lightning: float32 tf32, smi: memory, listings: bandwidth, nccl: nvlink}
A6000:
  architecture: Ampere
  tflops: {float64: 0.6, float32: 38.7, tf32: 77.4, float16: 154.8, bfloat16: 154.8}
  memory: 49140
  sold_as: [48]
  bandwidth: 768
  sms: 84
  l2: 6
  watts: 300
  pcie: 4
  nvlink: [4, 12, bridge]
  source: NVIDIA Ampere GA102 architecture whitepaper, RTX A6000
  checked: {lightning: float32 tf32, smi: memory, listings: bandwidth sms l2 pcie, nccl: nvlink}
RTX3080Ti-Laptop:
  family: RTX3080Ti
  edition: laptop
  architecture: Ampere
  tflops: {float64: 0.37, float32: 23.6, tf32: 23.6, float16: 47.2, bfloat16: 47.2}
  memory: 16384
  sold_as: [16]
  bandwidth: 512
  sms: 58
  l2: 4
  watts: 150  # the top of its range, which starts at 80
  pcie: 4
  source: NVIDIA's comparison of RTX 30 laptops, at the highest boost clock of 1,590 MHz. Many laptops allow less
  checked: {}
RTX3090:
  architecture: Ampere
  tflops: {float64: 0.56, float32: 35.6, tf32: 35.6, float16: 71, bfloat16: 71}
  memory: 24576
  sold_as: [24]
  bandwidth: 936
  sms: 82
  l2: 6
  watts: 350
  pcie: 4
  nvlink: [4, 12, bridge]
  source: NVIDIA Ampere GA102 architecture whitepaper
  checked: {lightning: float32 tf32, listings: bandwidth sms l2, nccl: nvlink}
L4:
  architecture: Ada
  tflops: {float64: 0.47, float32: 30.3, tf32: 60, float16: 121, bfloat16: 121, float8: 242}
  memory: 23034
  sold_as: [24]
  bandwidth: 300
  sms: 58
  l2: 48
  watts: 72
  pcie: 4
  source: NVIDIA Ada architecture whitepaper
  checked: {lightning: float32 tf32 float16 bfloat16, smi: memory}
L40S:
  architecture: Ada
  tflops: {float64: 1.4, float32: 91.6, tf32: 183, float16: 362, bfloat16: 362, float8: 733}
  memory: 46068
  sold_as: [48]
  bandwidth: 864
  sms: 142
  l2: 96
  watts: 350
  pcie: 4
  source: NVIDIA L40S datasheet
  checked: {aic: float16 float8 bandwidth pcie, smi: memory}
RTX4090:
  architecture: Ada
  tflops: {float64: 1.3, float32: 82.6, tf32: 82.6, float16: 165, bfloat16: 165, float8: 330}
  memory: 24564
  sold_as: [24]
  bandwidth: 1008
  sms: 128
  l2: 72
  watts: 450
  pcie: 4
  source: NVIDIA Ada architecture whitepaper
  checked: {lightning: float32 tf32, smi: memory}
H100:
  architecture: Hopper
  tflops: {float64: 67, float32: 67, tf32: 495, float16: 989, bfloat16: 989, float8: 1979}
  memory: 81559
  sold_as: [80]
  bandwidth: 3350
  sms: 132
  l2: 50
  watts: 700
  pcie: 5
  nvlink: [18, 20.6, switch]
  network: 3200
  source: NVIDIA H100 datasheet, and the Hopper architecture whitepaper
  checked: {lightning: float32 tf32 float16 bfloat16, smi: memory}
H100-PCIe:
  family: H100
  edition: pcie
  architecture: Hopper
  tflops: {float64: 51, float32: 51, tf32: 378, float16: 756, bfloat16: 756, float8: 1513}
  memory: 81559
  sold_as: [80]
  bandwidth: 2000
  sms: 114
  l2: 50
  watts: 350
  pcie: 5
  nvlink: [12, 20.6, bridge]
  source: NVIDIA Hopper architecture whitepaper
  checked: {lightning: float32 tf32 float16 bfloat16}
H100-NVL:
  family: H100
  edition: nvl
  architecture: Hopper
  tflops: {float64: 60, float32: 60, tf32: 418, float16: 835, bfloat16: 835, float8: 1671}
  memory: 95830
  sold_as: [94]
  bandwidth: 3900
  sms: 132
  l2: 50
  watts: 400
  pcie: 5
  nvlink: [12, 20.6, bridge]
  source: NVIDIA H100 datasheet, one card of the pair
  checked: {smi: memory}
H200:
  architecture: Hopper
  tflops: {float64: 67, float32: 67, tf32: 495, float16: 989, bfloat16: 989, float8: 1979}
  memory: 143771
  sold_as: [141]
  bandwidth: 4800
  sms: 132
  l2: 50
  watts: 700
  pcie: 5
  nvlink: [18, 20.6, switch]
  network: 3200
  source: NVIDIA H200 datasheet, SXM
  checked: {aic: float16 float8 bandwidth pcie network, smi: memory}
GH200:
  architecture: Hopper
  tflops: {float64: 67, float32: 67, tf32: 495, float16: 989, bfloat16: 989, float8: 1979}
  memory: 97871
  sold_as: [96, 120, 480]  # the driver's name gives the CPU's memory
  bandwidth: 4000
  sms: 132
  l2: 60
  watts: 700  # the H100's. The module's limit of up to 1,000 includes its CPU
  pcie: 5
  nvlink: [18, 20.6, mesh]
  network: 1600
  source: NVIDIA GH200 Grace Hopper datasheet, with HBM3. Real hosts have four at most
  checked: {smi: memory}
B200:
  architecture: Blackwell
  tflops: {float64: 37, float32: 75, tf32: 1100, float16: 2250, bfloat16: 2250, float8: 4500}
  memory: 183359
  sold_as: [180, 192]
  bandwidth: 8000
  sms: 148
  l2: 126
  watts: 1000
  pcie: 5
  nvlink: [18, 40, switch]
  network: 3200
  source: NVIDIA Blackwell datasheet, HGX B200
  checked: {aic: float16 float8 bandwidth network, smi: memory}
RTX5090:
  architecture: Blackwell
  tflops: {float64: 1.64, float32: 104.8, tf32: 104.8, float16: 209.5, bfloat16: 209.5, float8: 419}
  memory: 32607
  sold_as: [32]
  bandwidth: 1792
  sms: 170
  l2: 96
  watts: 575
  pcie: 5
  source: NVIDIA RTX Blackwell architecture whitepaper
  checked: {listings: float64 float32 tf32 bandwidth sms l2 pcie, smi: memory}
RTX-PRO-6000:
  architecture: Blackwell
  tflops: {float64: 2, float32: 126, tf32: 252, float16: 504, bfloat16: 504, float8: 1008}
  memory: 97887
  sold_as: [96]
  bandwidth: 1792
  sms: 188
  l2: 128
  watts: 600
  pcie: 5
  source: NVIDIA RTX PRO Blackwell architecture whitepaper, Workstation Edition
  checked: {listings: bandwidth sms pcie, smi: memory}
RTX-PRO-6000-MaxQ:
  family: RTX-PRO-6000
  edition: maxq
  architecture: Blackwell
  tflops: {float64: 1.7, float32: 110, tf32: 219, float16: 439, bfloat16: 439, float8: 878}
  memory: 97887
  sold_as: [96]
  bandwidth: 1792
  sms: 188
  l2: 128
  watts: 300
  pcie: 5
  source: NVIDIA RTX PRO Blackwell architecture whitepaper, Max-Q Workstation Edition
  checked: {smi: memory}
RTX-PRO-6000-Server:
  family: RTX-PRO-6000
  edition: server
  architecture: Blackwell
  tflops: {float64: 1.8, float32: 117, tf32: 234, float16: 468, bfloat16: 468, float8: 936}
  memory: 97887
  sold_as: [96]
  bandwidth: 1597
  sms: 188
  l2: 128
  watts: 600
  pcie: 5
  source: NVIDIA RTX PRO 6000 Server Edition datasheet, at 2,430 MHz. aic gives a bandwidth of 1,792
  checked: {aic: bfloat16 float8 memory pcie}
MI100:
  architecture: CDNA1
  tflops: {float64: 11.5, float32: 46.1, float16: 184.6, bfloat16: 92.3}
  memory: 32752
  sold_as: [32]
  bandwidth: 1229
  sms: 120
  l2: 8
  watts: 300
  pcie: 4
  source: AMD Instinct MI100 datasheet
  checked: {rocm: pcie}
MI210:
  architecture: CDNA2
  tflops: {float64: 45.3, float32: 45.3, float16: 181, bfloat16: 181}
  memory: 65520
  sold_as: [64]
  bandwidth: 1638
  sms: 104
  l2: 8
  watts: 300
  pcie: 4
  source: AMD Instinct MI210 datasheet
  checked: {}
MI250:
  architecture: CDNA2
  tflops: {float64: 45.3, float32: 45.3, float16: 181, bfloat16: 181}
  memory: 65520
  sold_as: [64, 128]
  bandwidth: 1638
  sms: 104
  l2: 8
  watts: 280
  pcie: 4
  source: AMD Instinct MI250 datasheet, halved. Each of its two dies is a device. Their uneven links are left out
  checked: {}
MI300X:
  architecture: CDNA3
  tflops: {float64: 163.4, float32: 163.4, tf32: 653.7, float16: 1307, bfloat16: 1307, float8: 2615}
  memory: 196592
  sold_as: [192]
  bandwidth: 5300
  sms: 304
  l2: 32
  watts: 750
  pcie: 5
  nvlink: [7, 48, mesh]
  network: 3200
  source: AMD Instinct MI300X datasheet. A link's rate is taken as three quarters of its 64 GB/s
  checked: {listings: float16 bandwidth}
