about: The shipped policy on models that it was not trained on, against the same search without it.

clusters: [4xV100-pcie, 4xV100-nvlink, 4xT4]
# Each problem leaves room: its lower bound is at most 40% of one device's time. So nmt has a batch of 1,024,
# since at its default the host is the limit.
graphs:
  nasnet: {memory_share: 2}
  pnasnet: {memory_share: 2}
  nmt: {batch_size: 1024}
  nasnet_tight: {source: nasnet, batch_size: 64, memory_share: 0.35, clusters: [4xV100-nvlink]}
  pnasnet_tight: {source: pnasnet, batch_size: 64, memory_share: 0.35, clusters: [4xV100-pcie]}
  pnasnet_pipelined: {source: pnasnet, batch_size: 64, microbatches: 2, memory_share: 2, clusters: [4xT4]}
  gpt2: {microbatches: 4, clusters: [4xV100-pcie]}
  # Over 25,000 ops each.
  nmt_long: {source: nmt, batch_size: 1024, sequence_length: 88, memory_share: 2, clusters: [4xV100-pcie, 4xT4]}
  nasnet_long: {source: nasnet, batch_size: 288, microbatches: 9, memory_share: 2, clusters: [4xT4]}
training_graphs_of: shipped
seeds: 5
budgets:
  - {seconds: 0.25, methods: [heft, heft_contention, untrained, no_learned_order, pretrained, anneal, lpca_gat]}
  - {seconds: 1, methods: [anneal, lpca_gat]}
  - {seconds: 5, methods: [anneal, lpca_gat, anneal_large, lpca_gat_large]}

baseline: anneal
methods:
  heft: {graphs: &usual [nasnet, pnasnet, nmt, nasnet_tight, pnasnet_tight, pnasnet_pipelined, gpt2]}
  heft_contention: {graphs: *usual}
  untrained: {placer: pretrained, settings: {trained: false}, graphs: *usual}
  no_learned_order: {placer: pretrained, settings: {learned_order: false}, graphs: *usual}
  pretrained: {versus: [[heft, heft_contention], untrained, no_learned_order], graphs: *usual}
  anneal: {graphs: *usual}
  lpca_gat: {graphs: *usual}
  anneal_large: {placer: anneal, graphs: &large [nmt_long, nasnet_long]}
  lpca_gat_large: {placer: lpca_gat, versus: [anneal_large], graphs: *large}
