defaults: [paper, _self_]

about: The learning methods of `paper` on two models, for longer. Raise budget.seconds until no run is marked.

graphs: {inception_v3: false, nmt: false, vgg16: false, pnasnet: false}
seeds: 5
budgets:
  - {seconds: 120}
methods:
  single: false
  lpca_gat: false
  lpca_gat_full: false
  lpca_gat_untrained: false
  anneal: false
