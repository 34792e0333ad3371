about: The shipped policy on models that it was not trained on, against search at 1, 5 and 20 s.

graphs:
  nasnet: {}
  pnasnet: {}
  nmt: {}
  gpt2: {}
training_graphs_of: shipped
clusters: [4xV100-pcie]
seeds: 3
budgets:
  - {seconds: 1}
  - {seconds: 5}
  - {seconds: 20}

baseline: heft
methods:
  heft: {}
  untrained: {placer: pretrained, settings: {trained: false}}
  pretrained: {versus: [untrained]}
  anneal: {}
  lpca_gat: {versus: [anneal]}
