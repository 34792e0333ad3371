about: The shipped policy on models that it was not trained on, against search at 1, 5 and 20 s.

graphs:
  nasnet: {}
  pnasnet: {}
  nmt: {}
  gpt2: {}
training_graphs_of: shipped
# Over PCIe, HEFT is often slower than one device and so easy to beat. NVLink is the harder test.
clusters: [4xV100-pcie, 4xV100-nvlink]
seeds: 2
budgets:
  - {seconds: 1}
  - {seconds: 5}
  - {seconds: 20}

baseline: heft
methods:
  heft: {}
  untrained: {placer: pretrained, settings: {trained: false}}
  no_learned_order: {placer: pretrained, settings: {learned_order: false}}
  pretrained: {versus: [untrained, no_learned_order]}
  anneal: {}
  lpca_gat: {versus: [anneal]}
