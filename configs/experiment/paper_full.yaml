defaults: [paper, _self_]

about: The learning methods of `paper` on two models, for longer. Raise budget.seconds until the curves are flat.

graphs: {inception_v3: false, nmt: false, vgg16: false, pnasnet: false}
seeds: 2
budgets:
  - {seconds: 25}
methods:
  lpca_gat_unrefined: {versus: [graphsage, pgnn, heft]}
  lpca_gat: false
  lpca_gat_full: false
  lpca_gat_untrained: false
  random: false
  anneal: false
