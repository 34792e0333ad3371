about: How the plans change with the number of devices, the bandwidth and the size of the graph.

clusters:
  2x48GBps: {devices: [{count: 2, kind: V100}], link: {bandwidth: 48 GB/s, latency: 10 us}}
  4x48GBps: {devices: [{count: 4, kind: V100}], link: {bandwidth: 48 GB/s, latency: 10 us}}
  8x48GBps: {devices: [{count: 8, kind: V100}], link: {bandwidth: 48 GB/s, latency: 10 us}}
  16x48GBps: {devices: [{count: 16, kind: V100}], link: {bandwidth: 48 GB/s, latency: 10 us}}
  4x3GBps: {devices: [{count: 4, kind: V100}], link: {bandwidth: 3 GB/s, latency: 10 us}}
  4x12GBps: {devices: [{count: 4, kind: V100}], link: {bandwidth: 12 GB/s, latency: 10 us}}
  4x192GBps: {devices: [{count: 4, kind: V100}], link: {bandwidth: 192 GB/s, latency: 10 us}}
graphs:
  nasnet: {}
  inception_v3: {clusters: [4x48GBps]}
  pnasnet: {clusters: [4x48GBps]}
  # Micro-batches multiply the ops to be ordered, and leave the groups as they are.
  nasnet_2_microbatches: {source: nasnet, microbatches: 2, clusters: [4x48GBps]}
  nasnet_4_microbatches: {source: nasnet, microbatches: 4, clusters: [4x48GBps]}
  nasnet_16_microbatches: {source: nasnet, microbatches: 16, clusters: [4x48GBps]}
seeds: 3
budgets:
  - {seconds: 4}

baseline: anneal
methods:
  heft: {}
  heft_contention: {}
  anneal: {}
  lpca_gat: {versus: [[heft, heft_contention]]}
